// The types that a weight format's CUDA fragment works with. weights/format.py states the contract.

constexpr int TILE_ROWS = 16;
constexpr int SLICE_COLUMNS = 64;
constexpr int RECORD_COLUMNS = 2 * SLICE_COLUMNS;

// One lane's part of 16 rows x 64 columns, decoded as the A operand of four mma steps. With lane = 4g + c, pairs[i]
// holds two values of row `g + 8 (i % 2)`, from column `8 (i / 2) + 2c`. The 64 columns fall into GROUPS equal
// quantisation groups, and a weight is its value times scales[its group][i % 2]. With no groups the values are the
// weights.
template <int GROUPS, bool WITH_OFFSETS = false>
struct Slice {
  static_assert(GROUPS == 0 || GROUPS == 1 || GROUPS == 2 || GROUPS == 4, "a group is 16, 32 or 64 columns");
  static constexpr bool OFFSETS = false;
  u32 pairs[16];
  float scales[GROUPS ? GROUPS : 1][2];

  DEV float scale_of_pair(int i) const { return GROUPS ? scales[i * GROUPS / 16][i % 2] : 1.f; }

  // Returns the first (0) or second (1) weight of pair i, times its row's scale.
  DEV float weight(int i, int half, float row_scale) const {
    return (half ? second_of(pairs[i]) : first_of(pairs[i])) * (scale_of_pair(i) * row_scale);
  }
};

// In a slice with offsets, a weight is its value times its scale, plus offsets[its group][i % 2].
template <int GROUPS>
struct Slice<GROUPS, true> : Slice<GROUPS> {
  static_assert(GROUPS > 0, "offsets belong to groups");
  static constexpr bool OFFSETS = true;
  float offsets[GROUPS][2];

  DEV float weight(int i, int half, float row_scale) const {
    const float value = half ? second_of(this->pairs[i]) : first_of(this->pairs[i]);
    return fmaf(value, this->scale_of_pair(i), offsets[i * GROUPS / 16][i % 2]) * row_scale;
  }
};

DEV int row_of_pair(int i) { return lane_index() / 4 + 8 * (i % 2); }
DEV int column_of_pair(int i) { return 8 * (i / 2) + 2 * (lane_index() % 4); }

// One slice's part of the planes that a file holds. The planes are numbered in the order of the format's plane_bytes.
struct Planes {
  const u8* planes[3];
  int first_row, first_column, columns;  // where the slice starts, and the length of a padded row

  // Returns the item that covers pair i's first column, from a plane that has one item for every SPAN columns.
  template <typename Item, int SPAN>
  DEV Item item(int plane, int i) const {
    const u64 column = static_cast<u64>(first_row + row_of_pair(i)) * columns + first_column + column_of_pair(i);
    return reinterpret_cast<const Item*>(planes[plane])[column / SPAN];
  }

  // Returns the block that holds pair i, from a plane that has BYTES bytes for every SPAN columns. The pair starts at
  // the block's column `column_in_block<SPAN>(i)`.
  template <int BYTES, int SPAN>
  DEV const u8* block(int plane, int i) const {
    const u64 column = static_cast<u64>(first_row + row_of_pair(i)) * columns + first_column + column_of_pair(i);
    return planes[plane] + column / SPAN * BYTES;
  }

  template <int SPAN>
  DEV int column_in_block(int i) const {
    return (first_column + column_of_pair(i)) % SPAN;
  }

  // Returns pair i's two fields, one in each half word. The plane has WIDTH bits a column, and fills bytes from the
  // lowest bit.
  template <int WIDTH>
  DEV u32 fields(int plane, int i) const {
    constexpr u32 MASK = (1 << WIDTH) - 1;
    u32 bits;
    if constexpr (WIDTH == 8) bits = item<u16, 2>(plane, i);
    else bits = item<u8, 8 / WIDTH>(plane, i) >> column_of_pair(i) * WIDTH % 8;
    return (bits & MASK) | (bits >> WIDTH & MASK) << 16;
  }
};

// A segment is consecutive tiles of a matrix that have one format: records [RECORDS][TILES], then a float for each row
// if the format has row scales. The input axis (K) is outermost, so all blocks of a matmul sweep memory together.
template <typename Format_, u64 OFFSET_, int TILES_, int FIRST_TILE_>
struct Segment {
  using Format = Format_;
  static constexpr u64 OFFSET = OFFSET_;
  static constexpr int TILES = TILES_, FIRST_TILE = FIRST_TILE_;

  static DEV const u8* record(const u8* matrix, int index, int tile) {
    return matrix + OFFSET + static_cast<u64>(index * TILES + tile) * Format::RECORD_BYTES;
  }
};

// A compile-time list of types, such as a matrix's segments. each(visit) calls visit(Item{}) for every one.
template <typename... Items>
struct List {
  template <typename Visit>
  static DEV void each(Visit visit) {
    (visit(Items{}), ...);
  }
};

// A range of a matmul's thread blocks, from FIRST_BLOCK on. Each block takes BLOCK_TILES of a segment's tiles, starting
// at FIRST_TILE.
template <typename Segment_, int FIRST_BLOCK_, int BLOCKS_, int FIRST_TILE_, int BLOCK_TILES_>
struct BlockRange {
  using Weights = Segment_;
  static constexpr int FIRST_BLOCK = FIRST_BLOCK_, BLOCKS = BLOCKS_;
  static constexpr int FIRST_TILE = FIRST_TILE_, BLOCK_TILES = BLOCK_TILES_;
};

// A matmul's main loop for one format (ops/linear/fused/variants.cuh), for warps that share from LEAST_TILES to TILES
// tiles.
template <typename Format_, int TILES_, int LEAST_TILES_ = TILES_>
struct Variant {
  using Format = Format_;
  static constexpr int TILES = TILES_, LEAST_TILES = LEAST_TILES_, WEIGHT_BYTES = TILES * Format::RECORD_BYTES;
  // In shared memory, the table and the slots for each record index start on lines of 128 bytes. A block's weights may
  // start inside a line of global memory, and are then skewed by as much in their slots.
  static constexpr int TABLE_ROOM = ceil_div(Format::TABLE_BYTES, 128) * 128;
  static constexpr int SLOT_BYTES = ceil_div(WEIGHT_BYTES, 128) * 128;
  static constexpr int SKEW_ROOM = Format::RECORD_BYTES % 128 ? 128 : 0;
};

template <typename... Others>
DEV constexpr int largest_of(int first, Others... others) {
  return ((first = others > first ? others : first), ..., first);
}

template <typename... Items>
struct VariantList {
  static constexpr int TILES = largest_of(Items::TILES...), WEIGHT_BYTES = largest_of(Items::WEIGHT_BYTES...);
  static constexpr int LEAST_TILES = -largest_of(-Items::LEAST_TILES...);
  static constexpr int LEAST_BYTES = -largest_of(-Items::LEAST_TILES * Items::Format::RECORD_BYTES...);
  static constexpr int SKEW_ROOM = largest_of(Items::SKEW_ROOM...);
  static constexpr bool ROW_SCALES = (Items::Format::ROW_SCALES || ...);

  // The shared memory that suffices for any item's table and so many record indices of its weights.
  template <int SLOTS>
  static constexpr int ROOM = largest_of(Items::TABLE_ROOM + SLOTS * Items::SLOT_BYTES + Items::SKEW_ROOM...);

  // Calls visit(Item{}) for the item with this index.
  template <typename Visit>
  static DEV void pick(int index, Visit visit) {
    int at = 0;
    (((++at == sizeof...(Items) || at - 1 == index) && (visit(Items{}), true)) || ...);
  }
};
