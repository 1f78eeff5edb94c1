// A grouped matmul: each block multiplies one group's tokens by some rows of that group's expert, which has ROWS.
// Constants: see _specialise in experts.py.
#include "grouping.cuh"
#include "matmul.cuh"

// Down reads these before its wait, so not from this multiprocessor's cache of an earlier layer's.
DEV Group find_group(const volatile Group* groups, const volatile int* choices) {
  const int index = blockIdx.z;
  if constexpr (GROUPED) return {groups[index].expert, groups[index].first, groups[index].count};
  const int expert = choices[index];
  return {expert, index, expert >= 0};
}

// Grid (an expert's tiles / BLOCK_TILES, 1, groups). Gate and up read a row for each token and write one for each place
// of the order. Down reads those, and writes each pair's row, times its weight, among the `out_rows` of its token.
KERNEL(THREADS, BLOCKS_TO_FIT) expert_linear(const u8* matrix, const bf16* x, const float* squares, float epsilon,
                                               const Group* groups, const int* order, const int* choices,
                                               const float* weights, void* out, int out_rows) {
  // Each kernel lets the next one start only once the groups are there. So down can read them, and fetch its
  // weights, while gate and up still run.
  if (GATED_WIDTH) await_previous();
  release_next();
  const Group group = find_group(groups, choices);
  if (group.count == 0) return await_previous();
  auto place = [&](int token) { return group.first + min(token, group.count - 1); };
  auto pair = [&](int token) { return GROUPED ? order[place(token)] : place(token); };
  auto input_row = [&](int token) { return GATED_WIDTH ? pair(token) / PER_TOKEN : place(token); };
  auto output_row = [&](int token) {
    return GATED_WIDTH ? place(token) : pair(token) / PER_TOKEN * out_rows + pair(token) % PER_TOKEN;
  };

  const int tile = blockIdx.x * BLOCK_TILES, first_of_expert = group.expert * (ROWS / TILE_ROWS);
  Block<Share<Segment0, 0, 0, 0, BLOCK_TILES>> block(matrix, x, input_row, group.count, first_of_expert + tile, 0);
  SumScales& scales = SumScales::of_block();
  float token_scale = 0.f;
  block.multiply([&] {
    if (GATED_WIDTH) scales.fetch_squares(squares, input_row, group.count);
    else token_scale = weights[pair(threadIdx.x)];
  });
  if (GATED_WIDTH && threadIdx.x < group.count) token_scale = scales.norm_scale(threadIdx.x, epsilon);
  block.write(out, output_row, tile, token_scale);
}
