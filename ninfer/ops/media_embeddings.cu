// Merges multimodal embeddings into the token embeddings. Each block has one token, and copies row sources[token] of
// `rows` to its row of `out`, unless that index is negative. Both have FEATURES columns.
KERNEL(256) place_media_rows(const int* sources, const bf16* rows, float* out) {
  release_next();
  await_previous();
  const int source = sources[blockIdx.x];
  if (source < 0) return;
  for (int feature = 4 * threadIdx.x; feature < FEATURES; feature += 4 * blockDim.x) {
    float values[4];
    load(values, rows + source * FEATURES + feature);
    store(out + blockIdx.x * FEATURES + feature, values);
  }
}
