// Reports the sizes that a weight format's fragment declares. If its Python class says otherwise, every other kernel
// overruns its memory.
KERNEL(32) sizes(int* out) {
  await_previous();
  out[0] = fragment::Format::RECORD_BYTES;
  out[1] = fragment::Format::ROW_SCALES;
}
