// The C fragment for formats that bring none. NumPy dequantises their weights to float32 while loading.
INLINE FloatBlock decode(Row row, Count block) {
  FloatBlock out;
  UNROLL for (int i = 0; i < 8; i++) out.values[i] = load_floats(row.planes[0] + 256 * block + 32 * i);
  return out;
}
