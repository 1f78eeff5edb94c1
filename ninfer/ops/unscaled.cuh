// What a matmul multiplies a token's sums by, to finish the norm before it. Twin of Unscaled in unscaled.py.
// SQUARE_PARTS is 0 for an input that needs nothing.
DEV float norm_scale(const float* squares, int token, float epsilon) {
  if constexpr (SQUARE_PARTS == 0) return 1.f;
  float sums[4] = {};
  UNROLL for (int part = 0; part < SQUARE_PARTS; part += 4) {
    float parts[4];
    load(parts, squares + token * SQUARE_PARTS + part);
    UNROLL for (int i = 0; i < 4; i++) sums[i] += parts[i];
  }
  return rsqrtf((sums[0] + sums[1] + (sums[2] + sums[3])) * (1.f / COLUMNS) + epsilon);
}
