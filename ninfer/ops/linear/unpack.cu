// Dequantisation kernels: whole matrices for prefill's cuBLASLt GEMM, and single rows for the embedding lookup.
// Layout.constants in weights/cuda_matrix.py sets the constants.
#include "unpack.cuh"

// Writes the matrix as bfloat16 [rows][COLUMNS]. Each warp has one slice, and the grid is (slices / 8, tiles).
KERNEL(256) dequantize(const u8* matrix, bf16* out) {
  // Each lane holds scattered pieces of 4 bytes. Staging them in shared memory coalesces the stores into whole lines.
  __shared__ uint4 staged[8][TILE_ROWS][SLICE_COLUMNS / 8 + 1];
  await_previous();
  const int slice = blockIdx.x * 8 + warp_index(), tile = blockIdx.y;
  if (slice * SLICE_COLUMNS >= COLUMNS) return;
  decode_weights(matrix, tile, slice, [&](int i, float first, float second) {
    reinterpret_cast<u32*>(staged[warp_index()][row_of_pair(i)])[column_of_pair(i) / 2] = pack_pair(first, second);
  });
  __syncwarp();
  const int chunk = lane_index() % 8, column = slice * SLICE_COLUMNS + 8 * chunk;
  UNROLL for (int pass = 0; pass < TILE_ROWS / 4; pass++) {
    const int row = 4 * pass + lane_index() / 8;
    bf16* to = out + static_cast<u64>(tile * TILE_ROWS + row) * COLUMNS + column;
    if (column < COLUMNS) *reinterpret_cast<uint4*>(to) = staged[warp_index()][row][chunk];
  }
}

// The embedding lookup writes [tokens][COLUMNS], and gives padding the row of token 0. Each warp has one slice, and the
// grid is (tokens, slices / 8).
KERNEL(256) embed(const u8* matrix, const Span* spans, int width, const int* history, int max_context, int shift,
                  int filler, float* out) {
  release_next();
  const Span span = spans[blockIdx.x / width];
  await_previous();
  const int index = blockIdx.x % width, slice = blockIdx.y * 8 + warp_index();
  if (slice * SLICE_COLUMNS >= COLUMNS) return;
  const int token = index >= span.count        ? 0
                    : index > 0 && filler >= 0 ? filler
                                               : history[span.slot * max_context + span.start + index + shift];
  decode_weights(matrix, token / TILE_ROWS, slice, [&](int i, float first, float second) {
    const int column = slice * SLICE_COLUMNS + column_of_pair(i);
    const float pair[2] = {first, second};
    if (row_of_pair(i) == token % TILE_ROWS && column < COLUMNS) store(out + blockIdx.x * COLUMNS + column, pair);
  });
}
