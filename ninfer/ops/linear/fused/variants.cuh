// Run-time dispatch on the weight format. One kernel serves all of a model's matrices of one shape (Family in
// family.py), so the number of kernels does not grow with the ways in which a file combines its formats. Only
// the main loop is compiled for each format.
//
// A block's warps form one side or two. With two, the first multiplies tiles of a gate and the second the same tiles of
// its value, each in its own format, and they meet in the SwiGLU epilogue.
//
// A side's shared memory has its format's lookup table, and then a ring of slots for weights. Formats with large tables
// have small records, so they take little more room than the others.

// Returns the warp's index through a shuffle, so that the compiler knows it is the same in all lanes.
DEV int uniform_warp_index() { return __shfl_sync(ALL_LANES, warp_index(), 0); }

// The tiles that one side of a block multiplies.
struct Share {
  int variant, tiles;
  int bytes, pitch;         // of one record index: in this share, and in its whole segment
  const u8* line;           // of 128 bytes, in which the weights start
  int skew;                 // how far into it they start
  const float* row_scales;  // null if the format has none
  const u8* table;
  int table_bytes, table_room, slot_bytes;

  template <typename Variant>
  static DEV Share of(const u8* segment, int segment_tiles, int first_tile, int tiles, int variant = 0) {
    using Format = typename Variant::Format;
    const int pitch = segment_tiles * Format::RECORD_BYTES;
    const float* row_scales = reinterpret_cast<const float*>(segment + u64{RECORDS} * pitch) + first_tile * TILE_ROWS;
    const int skew = static_cast<u32>(first_tile * Format::RECORD_BYTES) % 128;
    return {variant,
            tiles,
            tiles * Format::RECORD_BYTES,
            pitch,
            segment + first_tile * Format::RECORD_BYTES - skew,
            skew,
            Format::ROW_SCALES ? row_scales : nullptr,
            Format::TABLE_BYTES ? Format::table() : nullptr,
            Format::TABLE_BYTES,
            Variant::TABLE_ROOM,
            Variant::SLOT_BYTES};
  }
};

// Copies a share into its side's shared memory with cp.async. Each of the side's THREADS threads has a WeightStream.
// cp.async is far slower unless each line of global memory goes to one line of shared memory, so the skew is kept.
// If the segment's pitch is not whole lines, that serves only some record indices.
template <typename Variants, int THREADS>
struct WeightStream {
  Share share;
  u8* memory;
  int pitch;       // from one of the split's record indices to the next
  const u8* next;  // what this thread copies next, so that the main loop computes no addresses

  DEV WeightStream(const Share& share, u8* memory, int first_record, int splits)
      : share(share), memory(memory), pitch(splits * share.pitch),
        next(share.line + static_cast<u64>(first_record) * share.pitch + 16 * thread()) {}

  static DEV int thread() { return threadIdx.x % THREADS; }

  DEV void fetch_table() const {
    UNROLL_BY(1) for (int at = 16 * thread(); at < share.table_bytes; at += 16 * THREADS) {
      copy_async(memory + at, share.table + at);
    }
  }

  // Fetches the split's next record index into a slot of the ring.
  DEV void fetch(int slot) {
    copy<Variants, Variants::LEAST_BYTES>(memory + share.table_room + slot * share.slot_bytes);
  }

  // Does the same in fewer instructions, where the variant is known.
  template <typename Variant>
  DEV void fetch(int slot) {
    copy<Variant, Variant::LEAST_TILES * Variant::Format::RECORD_BYTES>(place_of<Variant>(slot));
  }

  template <typename Variant>
  DEV auto decode(int slot, int tile, int slice) const {
    return Variant::Format::decode(record_of<Variant>(slot, tile), slice, memory);
  }

  // Gives a slice without its pairs. Each lane may name a tile of its own.
  template <typename Variant>
  DEV auto decode_scales(int slot, int tile, int slice) const {
    typename Variant::Format::Decoded out;
    Variant::Format::decode_scales(out, record_of<Variant>(slot, tile), slice);
    return out;
  }

 private:
  template <typename Variant>
  DEV u8* place_of(int slot) const {
    return memory + Variant::TABLE_ROOM + slot * Variant::SLOT_BYTES;
  }

  template <typename Variant>
  DEV const u8* record_of(int slot, int tile) const {
    return place_of<Variant>(slot) + (Variant::SKEW_ROOM ? share.skew : 0) + tile * Variant::Format::RECORD_BYTES;
  }

  // `Bounds` is a variant or a list of them.
  template <typename Bounds, int LEAST_BYTES>
  DEV void copy(u8* to) {
    const int start = (Bounds::SKEW_ROOM ? share.skew : 0) - 16 * thread();
    const int end = start + (LEAST_BYTES == Bounds::WEIGHT_BYTES ? LEAST_BYTES : share.bytes);
    UNROLL for (int done = 0; done < Bounds::WEIGHT_BYTES + Bounds::SKEW_ROOM; done += 16 * THREADS) {
      const bool started = done > 0 || !Bounds::SKEW_ROOM || start <= 0;
      copy_async(to + 16 * thread() + done, next + done, started && (done + 16 * THREADS <= LEAST_BYTES || done < end));
    }
    next += pitch;
  }
};

// A kernel argument that says what each block multiplies. It must match `_assignments` in launch.py.
template <typename Variants, int SIDES, int RANGES>
struct Assignments {
  // The blocks from `first_block` on each take `tiles` of a segment's tiles, starting at `first_tile`.
  struct Range {
    int first_block, first_tile, tiles, segment_tiles;
    int out_tile;         // the segment's place in the matrix
    int variants[SIDES];  // indices into Variants
    int offsets[SIDES];   // of the segments, in units of 256 bytes
  } ranges[RANGES];

  // Returns the share of one side of a block, and sets `out_tile` to the block's place in the matrix. With two sides,
  // that counts the tiles of the gate and the value as if they alternated.
  DEV Share share_of(const u8* matrix, int block, int side, int& out_tile) const {
    Range range = ranges[0];
    UNROLL for (int i = 1; i < RANGES; i++) {
      if (block >= ranges[i].first_block) range = ranges[i];
    }
    const int tiles = Variants::LEAST_TILES == Variants::TILES ? Variants::TILES : range.tiles;
    // A segment's last block overlaps the one before rather than run past the end. Both write the same values.
    const int first_tile = min(range.first_tile + (block - range.first_block) * tiles, range.segment_tiles - tiles);
    out_tile = range.out_tile + first_tile * SIDES;
    const int variant = side ? range.variants[SIDES - 1] : range.variants[0];
    const u8* segment = matrix + u64{256} * (side ? range.offsets[SIDES - 1] : range.offsets[0]);
    Share share;
    Variants::pick(variant, [&](auto picked) {
      share = Share::of<decltype(picked)>(segment, range.segment_tiles, first_tile, tiles, variant);
    });
    return share;
  }
};

// Calls run(List{}) with the variants that the block's code must serve. With APART that is only the block's own, so
// each variant gets a prologue, accumulators and an epilogue of its own. That takes longer to compile, and is for
// kernels at the limit of their registers, in which shared accumulators would spill and wgmma would be serialised.
template <typename Variants, bool APART, typename Run>
DEV void with_variants(int variant, Run run) {
  if constexpr (APART) Variants::pick(variant, [&](auto picked) { run(VariantList<decltype(picked)>{}); });
  else run(Variants{});
}

template <typename BlockRange>
using VariantOf = Variant<typename BlockRange::Weights::Format, BlockRange::BLOCK_TILES>;

// Returns the share of a block whose segment and size are known at compile time.
template <typename BlockRange>
DEV Share share_in_range(const u8* matrix, int first_tile) {
  using Weights = typename BlockRange::Weights;
  return Share::of<VariantOf<BlockRange>>(Weights::record(matrix, 0, 0), Weights::TILES, first_tile,
                                          BlockRange::BLOCK_TILES);
}
