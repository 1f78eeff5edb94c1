// The CUDA fragment for BF16 weights. A record is [2 slices][4 quarters][32 lanes][4 pairs], so that a warp reads 512
// consecutive bytes at a time.
struct Format {
  static constexpr int RECORD_BYTES = 4096, GROUPS = 0;
  static constexpr bool ROW_SCALES = false;

  static DEV int place(int slice, int quarter) { return (slice * 4 + quarter) * 32 + lane_index(); }

  static DEV Slice<GROUPS> decode(const u8* record, int slice) {
    Slice<GROUPS> out;
    UNROLL for (int quarter = 0; quarter < 4; quarter++) {
      const auto pairs = reinterpret_cast<const Packed<u32, 4>*>(record)[place(slice, quarter)];
      UNROLL for (int i = 0; i < 4; i++) out.pairs[4 * quarter + i] = pairs.items[i];
    }
    return out;
  }

  static DEV bool repack(u8* record, int slice, const Planes& planes) {
    bool finite = true;
    UNROLL for (int i = 0; i < 16; i++) {
      const u32 pair = planes.item<u32, 2>(0, i);
      reinterpret_cast<u32*>(record)[4 * place(slice, i / 4) + i % 4] = pair;
      finite &= fabsf(first_of(pair)) < infinity() && fabsf(second_of(pair)) < infinity();
    }
    return finite;
  }

  static DEV bool encode(u8* record, int slice, const float (&weights)[32]) {
    UNROLL for (int quarter = 0; quarter < 4; quarter++) {
      float values[8];
      UNROLL for (int i = 0; i < 8; i++) values[i] = weights[8 * quarter + i];
      store(reinterpret_cast<bf16*>(record) + 8 * place(slice, quarter), values);
    }
    return true;
  }
};
