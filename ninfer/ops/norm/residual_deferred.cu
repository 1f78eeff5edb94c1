// As residual.cu, but a matmul finishes the norm: see deferred_norm.py. Constants: see Residual.for_matmuls.

// Four features for each thread, and one part of the squares for each warp: grid (parts / 2, tokens).
KERNEL(64) add_and_gain(float* stream, int started, Update update, const float* gain, bf16* out, float* squares,
                        bf16* copy, int copy_pitch) {
  release_next();
  const int token = blockIdx.y, feature = 4 * (blockIdx.x * 64 + threadIdx.x);
  float gains[4], values[4] = {}, before[4] = {};
  if (feature < FEATURES) load(gains, gain + feature);
  await_previous();
  if (feature < FEATURES) {
    if (started) load(before, stream + token * FEATURES + feature);
    update.read(values, token, feature);
    UNROLL for (int i = 0; i < 4; i++) {
      values[i] += before[i];
      gains[i] *= values[i];
    }
    store(out + token * FEATURES + feature, gains);
    store(stream + token * FEATURES + feature, values);
    if (copy) store(copy + token * copy_pitch + feature, values);
  }
  const float sum = warp_sum(dot(values, values));
  if (lane_index() == 0) squares[2 * (token * gridDim.x + blockIdx.x) + warp_index()] = sum;
}
