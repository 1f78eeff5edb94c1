// The CUDA fragment for asymmetric INT4 weights (W4A16, as in AWQ and GPTQ): unsigned 4-bit codes with a scale and a
// zero point for each GROUP columns of a row. A record is [2 slices][32 lanes][4 words], with four pairs in each word,
// and then [128 / GROUP][8][group words of rows g and g + 8]. A group word is a float scale whose lowest five bits hold
// the zero point.
struct Format {
  static constexpr int GROUPS = GROUP == 32 ? 2 : 1, RECORD_BYTES = 1024 + 64 * (128 / GROUP);
  static constexpr bool ROW_SCALES = false;
  static constexpr u32 BOTH = 0x10001, ZERO_BITS = 0x1f;
  static constexpr u32 BASE = 0x4300 * BOTH;  // bfloat16 128, in whose mantissa an integer u < 128 reads 128 + u

  using Words = Packed<u32, 4>;
  using GroupWords = Packed<u32, 2>;

  static DEV int place(int slice, int group) { return (slice * SLICE_COLUMNS / GROUP + group) * 8 + lane_index() / 4; }

  static DEV Slice<GROUPS> decode(const u8* record, int slice) {
    const Words words = reinterpret_cast<const Words*>(record)[slice * 32 + lane_index()];
    Slice<GROUPS> out;
    UNROLL for (int group = 0; group < GROUPS; group++) {
      const GroupWords rows = reinterpret_cast<const GroupWords*>(record + 1024)[place(slice, group)];
      UNROLL for (int lower = 0; lower < 2; lower++) {
        const u32 offset = (rows.items[lower] & ZERO_BITS) * BOTH + (BASE | 0x8000 * BOTH);  // -(128 + zero point)
        out.scales[group][lower] = __uint_as_float(rows.items[lower] & ~ZERO_BITS);
        UNROLL for (int pair = group * 16 / GROUPS + lower; pair < (group + 1) * 16 / GROUPS; pair += 2) {
          const u32 biased = and_or(words.items[pair / 4] >> pair % 4 * 4, 15 * BOTH, BASE);
          out.pairs[pair] = fma_pairs(biased, 0x3f80 * BOTH, offset);
        }
      }
    }
    return out;
  }

  static DEV bool repack(u8* record, int slice, const Planes& planes) {
    Words words = {};
    UNROLL for (int pair = 0; pair < 16; pair++) words.items[pair / 4] |= planes.fields<4>(0, pair) << pair % 4 * 4;
    reinterpret_cast<Words*>(record)[slice * 32 + lane_index()] = words;
    bool finite = true;
    UNROLL for (int group = 0; group < GROUPS; group++) {
      GroupWords rows;
      UNROLL for (int lower = 0; lower < 2; lower++) {
        rows.items[lower] = planes.item<u32, GROUP>(1, group * 16 / GROUPS + lower);
        finite &= fabsf(__uint_as_float(rows.items[lower])) < infinity();
      }
      if (lane_index() % 4 == 0 && slice * SLICE_COLUMNS % GROUP == 0)
        reinterpret_cast<GroupWords*>(record + 1024)[place(slice, group)] = rows;
    }
    return finite;
  }
};
