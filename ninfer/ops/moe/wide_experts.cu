// The MoE grouped GEMM for prefill, where an expert has tens to hundreds of tokens. The rows and arguments are as in
// experts.cu. moe/cuda.py sets the constants.
#include "grouping.cuh"
#include "../linear/wide_matmul.cuh"

// The grid has Routed::BLOCKS for each group.
KERNEL(THREADS, BLOCKS_TO_FIT) wide_expert_linear(const u8* matrix, const bf16* x, const float* squares, float epsilon,
                                                  const Group* groups, const int* order, const float* weights,
                                                  Output* out, int out_rows) {
  __shared__ float token_scales[TOKENS];
  __shared__ int output_rows[TOKENS];
  release_next();
  await_previous();
  const Group group = groups[blockIdx.x / Routed::BLOCKS];
  if (group.count == 0) return;
  auto place = [&](int token) { return group.first + min(token, group.count - 1); };
  auto input_row = [&](int token) { return GATED_WIDTH ? order[place(token)] / PER_TOKEN : place(token); };
  const int tile = blockIdx.x % Routed::BLOCKS * Routed::BLOCK_TILES;
  const int first_tile = group.expert * (ROWS / TILE_ROWS) + tile;
  Block<Routed> block(matrix, x, input_row, group.count, first_tile, 0);
  block.multiply([&] {
    if (threadIdx.x >= group.count) return;
    const int pair = order[place(threadIdx.x)], token = pair / PER_TOKEN;
    const auto* my_squares = reinterpret_cast<const Packed<float, 4>*>(squares + token * SQUARE_PARTS);
    token_scales[threadIdx.x] = GATED_WIDTH ? inverse_rms(my_squares, epsilon) : weights[pair];
    output_rows[threadIdx.x] = GATED_WIDTH ? place(threadIdx.x) : token * out_rows + pair % PER_TOKEN;
  });
  block.write(out, [&](int token) { return output_rows[token]; }, tile, matrix, first_tile, token_scales);
}
