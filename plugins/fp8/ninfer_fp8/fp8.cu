// The CUDA fragment for FP8 (E4M3) weights, used as W8A16. A record is [2 slices][2 halves][32 lanes][4 words], and
// each word holds two pairs. With BLOCK_SCALES it ends with [8][float scales of rows g and g + 8].
//
// Dequantising needs no conversion instruction. A code's bits, dropped into a bfloat16 (sign at 15, the rest at 10..4),
// read 2^-120 of its value, subnormal or not. A word's first pair lies just there. Its second pair fills the gaps: the
// sign at 11, then 14..12, then 3..0.
struct Format {
  static constexpr int GROUPS = BLOCK_SCALES ? 1 : 0, RECORD_BYTES = 2048 + 64 * GROUPS;
  static constexpr bool ROW_SCALES = !BLOCK_SCALES;
  static constexpr u32 BOTH = 0x10001;

  using Words = Packed<u32, 4>;

  static DEV int place(int slice, int half) { return (slice * 2 + half) * 32 + lane_index(); }

  static DEV Slice<GROUPS> decode(const u8* record, int slice) {
    constexpr u32 RESCALE = 0x7b80 * BOTH, MINUS_ZERO = 0x8000 * BOTH;  // 2^120; adding -0 changes nothing
    Slice<GROUPS> out;
    UNROLL for (int half = 0; half < 2; half++) {
      const Words words = reinterpret_cast<const Words*>(record)[place(slice, half)];
      UNROLL for (int i = 0; i < 4; i++) {
        const u32 word = words.items[i], second = and_or(word << 4, 0x80f0 * BOTH, word >> 4 & 0x0700 * BOTH);
        out.pairs[8 * half + 2 * i] = fma_pairs(word & 0x87f0 * BOTH, RESCALE, MINUS_ZERO);
        out.pairs[8 * half + 2 * i + 1] = fma_pairs(second, RESCALE, MINUS_ZERO);
      }
    }
    if (BLOCK_SCALES) load(out.scales[0], reinterpret_cast<const float*>(record + 2048) + lane_index() / 4 * 2);
    return out;
  }

  // Packs a slice, and returns false if a code is NaN. codes_of(pair) has a code in each half word.
  template <typename Codes>
  static DEV bool write(u8* record, int slice, Codes codes_of) {
    u32 carries = 0;  // adding one to a NaN's seven ones carries into bit 7
    UNROLL for (int half = 0; half < 2; half++) {
      Words words;
      UNROLL for (int i = 0; i < 4; i++) {
        const u32 first = codes_of(8 * half + 2 * i), second = codes_of(8 * half + 2 * i + 1);
        words.items[i] = (first & 0x80 * BOTH) << 8 | (first & 0x7f * BOTH) << 4 | (second & 0x80 * BOTH) << 4 |
                         (second & 0x70 * BOTH) << 8 | (second & 0x0f * BOTH);
        carries |= ((first & 0x7f * BOTH) + BOTH) | ((second & 0x7f * BOTH) + BOTH);
      }
      reinterpret_cast<Words*>(record)[place(slice, half)] = words;
    }
    return !(carries & 0x80 * BOTH);
  }

  static DEV bool repack(u8* record, int slice, const Planes& planes) {
    bool finite = write(record, slice, [&](int pair) { return planes.fields<8>(0, pair); });
    if (BLOCK_SCALES && slice == 0 && lane_index() % 4 == 0) {
      const float scales[2] = {planes.item<float, 128>(1, 0), planes.item<float, 128>(1, 1)};
      store(reinterpret_cast<float*>(record + 2048) + lane_index() / 4 * 2, scales);
      finite &= fabsf(scales[0]) < infinity() && fabsf(scales[1]) < infinity();
    }
    return finite;
  }

  // Only the format with row scales can quantise.
  static DEV bool encode(u8* record, int slice, const float (&weights)[32]) {
    return write(record, slice,
                 [&](int pair) { return E4M3::encode(weights[2 * pair]) | E4M3::encode(weights[2 * pair + 1]) << 16; });
  }
};
