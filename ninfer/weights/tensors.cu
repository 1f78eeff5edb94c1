// Generates random weights on the device. RandomTensor.read in tensors.py is the reference implementation.

// Each block writes one row of `out`.
KERNEL(256) generate_rows(bf16* out, int first_row, int columns, int seed, float scale, float mean) {
  await_previous();
  const u64 key = mix(seed, 0), first = static_cast<u64>(first_row + blockIdx.x) * columns;
  for (int column = threadIdx.x; column < columns; column += blockDim.x) {
    const u32 bits = mix(key, first + column);
    const int sum = (bits & 255) + (bits >> 8 & 255) + (bits >> 16 & 255) + (bits >> 24);
    out[static_cast<u64>(blockIdx.x) * columns + column] = to_bf16((sum - 510) * scale + mean);
  }
}
