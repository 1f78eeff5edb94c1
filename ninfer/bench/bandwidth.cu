// Measures the GPU's memory bandwidth, which is the roofline of decoding. Every byte is loaded once, and nothing is
// stored.

constexpr int LOADS = 8;  // in flight for each thread

// A block reads 32 KiB.
KERNEL(256, 4) read_all(const uint4* data, u32* sink) {
  await_previous();
  data += static_cast<u64>(blockIdx.x) * LOADS * 256 + threadIdx.x;
  uint4 loaded[LOADS];
  UNROLL for (int i = 0; i < LOADS; i++) loaded[i] = data[i * 256];
  u32 digest = 0;
  UNROLL for (int i = 0; i < LOADS; i++) digest += loaded[i].x ^ loaded[i].y ^ loaded[i].z ^ loaded[i].w;
  if (digest == 0x12345678u) *sink = digest;  // almost never true, but the compiler must keep the loads
}
