// The C fragment for a quantised KV cache, with the rows of quantised.py: the codes, and then a scale for each GROUP of
// them. KIND is 0 for INT8, 1 for FP8 and 2 for FP4.
enum { OWN(CODE_BYTES) = KIND == 2 ? HEAD_DIM / 2 : HEAD_DIM };

// This is the inverse of lowbit_float. It makes no subnormal float32 on the way, which the processor would read as
// zero.
INLINE Floats OWN(widen)(Words bits, int mantissa, int exponent) {
  const int bias = (1 << (exponent - 1)) - 1;
  const Ints magnitude = (Ints)bits & ((1 << (mantissa + exponent)) - 1);
  const Floats normal = (Floats)((magnitude << (23 - mantissa)) + ((127 - bias) << 23));
  const Floats subnormal = to_floats(magnitude) * (1.f / (1 << (bias - 1 + mantissa)));
  return (Floats)((Words)choose(magnitude < 1 << mantissa, subnormal, normal) | bits >> (mantissa + exponent) << 31);
}

INLINE Floats OWN(scale)(const u8* row, int group) {
  if (KIND != 2) return all_float16(row + OWN(CODE_BYTES) + 2 * group);
  const u8 bits = row[OWN(CODE_BYTES) + group];
  return bits == 0x7f ? all_floats(NAN) : OWN(widen)((Words)all_ints(bits), 3, 4);
}

// The fast Hadamard transform, which spreads a row's outliers before it is quantised.
static void OWN(rotate)(float row[HEAD_DIM]) {
  if (!ROTATED) return;
  for (int step = 1; step < HEAD_DIM; step *= 2)
    for (int start = 0; start < HEAD_DIM; start += 2 * step)
      for (int i = start; i < start + step; i++) {
        const float low = row[i], high = row[i + step];
        row[i] = low + high;
        row[i + step] = low - high;
      }
  for (int i = 0; i < HEAD_DIM; i++) row[i] *= ROTATION_SCALE;
}

// A group that is not finite gets NaN for its scale.
static void OWN(encode)(u8* to, const float row[HEAD_DIM]) {
  memset(to, 0, OWN(CODE_BYTES));
  for (int group = 0; group < HEAD_DIM / GROUP; group++) {
    const float* x = row + group * GROUP;
    const float largest_code = KIND == 0 ? 127.f : KIND == 1 ? 448.f : 6.f;
    const float peak = peak_of(x, GROUP);
    const float least = peak == 0.f || KIND == 0 ? 0.f : KIND == 1 ? 0x1p-24f : 0x1p-9f;
    const float wanted = MIN(MAX(peak / largest_code, least), KIND == 2 ? 448.f : 65504.f);
    if (KIND == 2) {
      to[OWN(CODE_BYTES) + group] = isfinite(peak) ? lowbit_float(wanted, 3, 4) : 0x7f;
    } else {
      const uint16_t bits = isfinite(peak) ? lowbit_float(wanted, 10, 5) : 0x7e00;
      memcpy(to + OWN(CODE_BYTES) + 2 * group, &bits, sizeof bits);
    }
    const float scale = OWN(scale)(to, group)[0];
    for (int i = 0, at = group * GROUP; scale > 0.f && i < GROUP; i++, at++) {
      const float code = MIN(MAX(KIND == 2 ? x[i] / scale : x[i] * (1 / scale), -largest_code), largest_code);
      if (KIND == 0) to[at] = (int8_t)rintf(code);
      else if (KIND == 1) to[at] = lowbit_float(code, 3, 4);
      else to[at / 2] |= lowbit_float(code, 1, 2) << at % 2 * 4;
    }
  }
}

INLINE Floats OWN(decode)(const u8* row, int vector) {
  const Floats scale = OWN(scale)(row, vector * LANES / GROUP);
  if (KIND == 0) return to_floats((Ints)(widen_bytes(row + 8 * vector) << 24) >> 24) * scale;
  if (KIND == 1) return OWN(widen)(widen_bytes(row + 8 * vector), 3, 4) * scale;
  int32_t nibbles;
  memcpy(&nibbles, row + 4 * vector, sizeof nibbles);
  return OWN(widen)((Words)all_ints(nibbles) >> (Words){0, 4, 8, 12, 16, 20, 24, 28} & 15, 1, 2) * scale;
}
