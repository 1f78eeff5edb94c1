// Multiplies an MoE shared expert's output by its gate, when that expert ran as matmuls of its own. moe/cuda.py sets
// the constants.

// Each thread has eight features, and the grid is (tokens, FEATURES / 2048). The tokens' rows of `out` lie `pitch`
// apart.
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
