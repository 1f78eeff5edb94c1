// The types that a weight format's CUDA fragment works with. weights/format.py states the contract.

constexpr int TILE_ROWS = 16;
constexpr int SLICE_COLUMNS = 64;
constexpr int RECORD_COLUMNS = 2 * SLICE_COLUMNS;

// One lane's part of 16 rows x 64 columns, decoded as the A operand of four mma steps. With lane = 4g + c, pairs[i]
// holds two values of row `g + 8 (i % 2)`, from column `8 (i / 2) + 2c`. The 64 columns fall into GROUPS equal
// quantisation groups, and a weight is its value times scales[its group][i % 2]. With no groups the values are the
// weights.
template <int GROUPS>
struct Slice {
  static_assert(GROUPS == 0 || GROUPS == 1 || GROUPS == 2 || GROUPS == 4, "a group is 16, 32 or 64 columns");
  u32 pairs[16];
  float scales[GROUPS ? GROUPS : 1][2];

  DEV float scale_of_pair(int i) const { return GROUPS ? scales[i * GROUPS / 16][i % 2] : 1.f; }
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
template <typename Format_, u64 OFFSET, int RECORDS, int TILES_, int FIRST_TILE_>
struct Segment {
  using Format = Format_;
  static constexpr int TILES = TILES_, FIRST_TILE = FIRST_TILE_;
  static constexpr u64 PITCH = static_cast<u64>(TILES) * Format::RECORD_BYTES;  // from one record index to the next

  static DEV const u8* record(const u8* matrix, int index, int tile) {
    return matrix + OFFSET + index * PITCH + static_cast<u64>(tile) * Format::RECORD_BYTES;
  }

  static DEV const float* row_scales(const u8* matrix) {
    return reinterpret_cast<const float*>(matrix + OFFSET + RECORDS * PITCH);
  }

  static DEV float row_scale(const u8* matrix, int row) { return Format::ROW_SCALES ? row_scales(matrix)[row] : 1.f; }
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
