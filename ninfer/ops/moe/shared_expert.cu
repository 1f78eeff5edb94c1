// Weighs the output of a shared expert that had matmuls of its own. Constants: see _run_shared in moe/op.py.

// Eight features for each thread: grid (tokens, FEATURES / 2048). A token's row of `out` is `pitch` after the one
// before.
KERNEL(256) weigh_shared(Input input, const float* weights, Output* out, int pitch) {
  release_next();
  await_previous();
  const int token = blockIdx.x, feature = 8 * (blockIdx.y * 256 + threadIdx.x);
  if (feature >= FEATURES) return;
  float values[8];
  input.read(values, token, feature);
  UNROLL for (int i = 0; i < 8; i++) values[i] *= weights[token];
  store(out + static_cast<u64>(token) * pitch + feature, values);
}
