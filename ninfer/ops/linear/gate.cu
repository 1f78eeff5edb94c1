// SwiGLU, silu(gate) * value, for matmuls that do not fuse it into their epilogue. linear/cuda.py sets the constants.

// Writes [tokens][WIDTH]. Each thread has eight columns, and the grid is (WIDTH / 2048, tokens).
KERNEL(256) gate_values(Input input, bf16* out) {
  release_next();
  await_previous();
  const int column = 8 * (blockIdx.x * blockDim.x + threadIdx.x), token = blockIdx.y;
  if (column >= WIDTH) return;
  const int gate_column = column / TILE_ROWS * TILE_ROWS * TILE_STEP + column % TILE_ROWS;
  float gates[8], values[8];
  input.read(gates, token, gate_column);
  input.read(values, token, gate_column + VALUE_COLUMN);
  UNROLL for (int i = 0; i < 8; i++) values[i] *= silu(gates[i]);
  store(out + static_cast<u64>(token) * WIDTH + column, values);
}
