// A spin kernel keeps the stream busy while the host queues the kernels after it, so that their timings include no
// launch latency.

// One thread takes `steps` steps, each of which needs the one before.
KERNEL(32) stall(int steps, u32* sink) {
  await_previous();
  if (threadIdx.x) return;
  u32 state = steps;
  for (int step = 0; step < steps; step++) state = (state ^ state >> 15) * 0x2C1B3C6Du;
  if (state == 0) *sink = state;  // never, as a step maps only 0 to 0, but the compiler must keep the loop
}
