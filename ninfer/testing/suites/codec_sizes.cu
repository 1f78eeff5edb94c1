// Reports the sizes that a KV row codec's fragment declares. If its Python class says otherwise, every other kernel
// overruns its memory.
KERNEL(32) sizes(int* out) {
  await_previous();
  out[0] = fragment::Rows::CODE_BYTES;
  out[1] = fragment::Rows::SCALE_BYTES;
}
