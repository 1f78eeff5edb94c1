// FP8 (E4M3) and FP4 (E2M1) conversions. They use integer instructions, because cards before sm_89 have no others for
// these types.

// A float with a sign bit, EXPONENT bits, MANTISSA bits and no infinity. LARGEST is the code of its largest finite
// value.
template <int EXPONENT, int MANTISSA, u32 LARGEST>
struct Minifloat {
  static constexpr int SIGN = EXPONENT + MANTISSA, DROPPED = 23 - MANTISSA, BIAS = (1 << (EXPONENT - 1)) - 1;

  static DEV float power_of_two(int exponent) { return __uint_as_float((127 + exponent) << 23); }

  // Dropped into a float's fields, a code reads its value times 2^(BIAS - 127), subnormal or not.
  static DEV float decode(u32 code) {
    const u32 bits = (code >> SIGN & 1) << 31 | (code & ((1 << SIGN) - 1)) << DROPPED;
    return __uint_as_float(bits) * power_of_two(127 - BIAS);
  }

  // Rounds to nearest even, and saturates.
  static DEV u32 encode(float value) {
    const float magnitude = fminf(fabsf(value), decode(LARGEST));
    const u32 bits = __float_as_uint(magnitude) - ((127 - BIAS) << 23);
    const u32 code = magnitude < power_of_two(1 - BIAS)
                         ? __float2int_rn(magnitude * power_of_two(BIAS - 1 + MANTISSA))
                         : (bits + (1 << (DROPPED - 1)) - 1 + (bits >> DROPPED & 1)) >> DROPPED;
    return code | __float_as_uint(value) >> 31 << SIGN;
  }
};

using E4M3 = Minifloat<4, 3, 0x7e>;  // up to 448
using E2M1 = Minifloat<2, 1, 0x7>;   // up to 6
