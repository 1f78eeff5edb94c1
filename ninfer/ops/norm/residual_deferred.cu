// Fused residual add and deferred RMSNorm. This kernel applies the gain and writes partial sums of squares, and the
// next matmul's epilogue divides by the root mean square: see ops/deferred_norm.py. norm/cuda.py sets the constants.

// Each thread has four features, and each warp writes one part of the squares. The grid is (parts / 2, tokens).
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
