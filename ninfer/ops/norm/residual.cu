// Fused residual add and RMSNorm, which also reduces the update's split-K partial sums. norm/cuda.py sets the
// constants.

// Each block has one token, and each thread has four features in each of PASSES passes. Unless `started`, the residual
// stream begins with this update. `copy`, if given, gets the stream before the norm.
KERNEL(THREADS) add_and_norm(float* stream, int started, Update update, const float* gain, float epsilon, bf16* out,
                             int out_pitch, bf16* copy, int copy_pitch) {
  release_next();
  const u64 token = blockIdx.x;
  auto each_pass = [](auto visit) {
    UNROLL for (int pass = 0; pass < PASSES; pass++) {
      if (const int feature = 4 * (pass * THREADS + threadIdx.x);
          4 * PASSES * THREADS == FEATURES || feature < FEATURES)
        visit(pass, feature);
    }
  };
  float gains[PASSES][4], values[PASSES][4], squares = 0.f;
  each_pass([&](int pass, int feature) { load(gains[pass], gain + feature); });
  await_previous();
  each_pass([&](int pass, int feature) {
    float before[4] = {};
    if (started) load(before, stream + token * FEATURES + feature);
    update.read(values[pass], token, feature);
    UNROLL for (int i = 0; i < 4; i++) values[pass][i] += before[i];
    squares += dot(values[pass], values[pass]);
  });
  const float scale = rsqrtf(block_sum(squares) * (1.f / FEATURES) + epsilon);
  each_pass([&](int pass, int feature) {
    store(stream + token * FEATURES + feature, values[pass]);
    if (copy) store(copy + token * copy_pitch + feature, values[pass]);
    UNROLL for (int i = 0; i < 4; i++) values[pass][i] *= scale * gains[pass][i];
    store(out + token * out_pitch + feature, values[pass]);
  });
}
