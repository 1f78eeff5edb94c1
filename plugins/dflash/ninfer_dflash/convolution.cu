// One side of DFlash2's dynamic convolution, which is causal and has two taps. convolution.py has the reference
// implementation.

// Each thread has four channels, and the grid is (CHANNELS / 512, tokens). Tap 0 multiplies the token, and tap 1 the
// token before it.
KERNEL(128) convolve_block(Input input, Changes changes, const float* base, int side, int width, bf16* out) {
  release_next();
  await_previous();
  const int channel = 4 * (blockIdx.x * blockDim.x + threadIdx.x), token = blockIdx.y;
  if (channel >= CHANNELS) return;
  float sums[4] = {};
  UNROLL for (int tap = 0; tap < 2; tap++) {
    if (tap > token % width) break;
    const int row = 2 * side + tap;
    const float change = changes.at(token, (row * CHANNELS + channel) / GROUP);
    float values[4], taps[4];
    input.read(values, token - tap, channel);
    load(taps, base + row * CHANNELS + channel);
    UNROLL for (int i = 0; i < 4; i++) sums[i] = fmaf(taps[i] + change, values[i], sums[i]);
  }
  store(out + token * CHANNELS + channel, sums);
}
