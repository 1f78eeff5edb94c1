// The C fragment for BF16 weights. A bfloat16 is the upper half of a float32.
INLINE FloatBlock decode(Row row, Count block) {
  FloatBlock out;
  UNROLL for (int i = 0; i < 8; i++) out.values[i] = (Floats)(widen_shorts(row.planes[0] + 128 * block + 16 * i) << 16);
  return out;
}
