// The C fragment for symmetric groupwise integer weights: signed BITS-bit codes with a float16 scale for each 64
// columns (32 for 8 bits). It reads the planes that formats.py describes.
#define INTEGER_CODES
enum { CODE_BITS = BITS };

#if BITS == 8
INLINE int column_of(int vector, int byte) { return byte / 16 * 32 + 16 * vector + byte % 16; }

INLINE IntegerBlock decode(Row row, Count block) {
  const u8 *codes = row.planes[0] + 64 * block, *scales = row.planes[1] + 4 * block;
  return (IntegerBlock){
      .codes = {load_two(codes, codes + 32), load_two(codes + 16, codes + 48)},
      .scales = choose((Ints){-1, -1, -1, -1}, all_float16(scales), all_float16(scales + 2)),
  };
}

#else
// The low nibbles are the even columns, and the high ones the odd. So a 32-bit lane has eight neighbouring columns.
INLINE int column_of(int vector, int byte) { return 2 * byte + vector; }

// Flipping the top bit of a two's complement code adds the offset that the core's matmul expects.
INLINE IntegerBlock decode(Row row, Count block) {
  const Words low = load_words(row.planes[0] + 32 * block) ^ (BITS == 4 ? 0x88888888 : 0);
  Words even = low & 0x0f0f0f0f, odd = low >> 4 & 0x0f0f0f0f;
#if BITS == 5
  // A lane's eight bits are one byte. Copies of it, each moved up by six more bits, bring a pair to each byte.
  const Words high = widen_bytes(row.planes[1] + 8 * block) ^ 0xff;
  even |= (high & 0x55) * 0x410410 & 0x10101010;
  odd |= (high & 0xaa) * 0x208208 & 0x10101010;
#elif BITS == 6
  // A lane's eight fields are four nibbles, which are spread to one in each byte.
  Words high = widen_shorts(row.planes[1] + 16 * block) ^ 0xaaaa;
  high = (high | high << 8) & 0x00ff00ff;
  high |= high << 4;
  even |= high << 4 & 0x30303030;
  odd |= high << 2 & 0x30303030;
#endif
  return (IntegerBlock){{(Bytes)even, (Bytes)odd}, all_float16(row.planes[BITS == 4 ? 1 : 2] + 2 * block)};
}
#endif

// Packs `width` bits of each code, from bit `shift` on, filling bytes from the bottom.
INLINE void pack(u8* to, const int32_t codes[BLOCK_COLUMNS], int shift, int width) {
  for (int byte = 0; byte < BLOCK_COLUMNS * width / 8; byte++) {
    u8 bits = 0;
    UNROLL for (int i = 0; i < 8 / width; i++) {
      bits |= (codes[byte * 8 / width + i] >> shift & ((1 << width) - 1)) << i * width;
    }
    to[byte] = bits;
  }
}

#define ENCODES
INLINE void encode(Row row, Count block, const float weights[BLOCK_COLUMNS]) {
  enum { GROUP = BITS == 8 ? 32 : 64, HIGHEST = (1 << (BITS - 1)) - 1, LOWEST = BITS == 8 ? -HIGHEST : -HIGHEST - 1 };
  enum { LOW_BITS = BITS == 8 ? 8 : 4, HIGH_BITS = BITS - LOW_BITS };
  int32_t codes[BLOCK_COLUMNS];
  for (int first = 0; first < BLOCK_COLUMNS; first += GROUP) {
    const float peak = peak_of(weights + first, GROUP), step = peak / HIGHEST;
    uint32_t peak_bits;  // compared as an integer, since the processor reads a subnormal float as zero
    memcpy(&peak_bits, &peak, sizeof peak_bits);
    const uint16_t bits = step < 65520.f ? MAX(lowbit_float(step, 10, 5), peak_bits != 0) : 0x7c00;  // else infinity
    u8* scale = row.planes[HIGH_BITS ? 2 : 1] + (block * BLOCK_COLUMNS + first) / GROUP * sizeof bits;
    memcpy(scale, &bits, sizeof bits);
    const float reciprocal = bits ? 1 / all_float16(scale)[0] : 0.f;
    for (int i = first; i < first + GROUP; i += LANES) {
      const Words rounded = (Words)(load_floats(weights + i) * reciprocal + ROUNDER);
      store_floats(codes + i, (Floats)((Ints)(rounded << 16) >> 16));
    }
  }
  for (int i = 0; i < BLOCK_COLUMNS; i++) codes[i] = MIN(MAX(codes[i], LOWEST), HIGHEST);
  pack(row.planes[0] + 8 * LOW_BITS * block, codes, 0, LOW_BITS);
#if BITS == 5 || BITS == 6
  pack(row.planes[1] + 8 * HIGH_BITS * block, codes, 4, HIGH_BITS);
#endif
}
