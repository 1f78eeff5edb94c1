// The kernel of the decode matmul, a weight-only split-K matmul for a few tokens. linear/cuda.py sets the constants.
#include "matmul.cuh"

// The grid is (blocks of all BlockRanges, SPLITS, tokens / TOKENS). x is [tokens][COLUMNS], and comes with `squares` if
// its RMSNorm is deferred. `ahead` points to `lines_ahead` lines of 128 bytes that the next matmul will read.
KERNEL(THREADS, BLOCKS_TO_FIT) linear(const u8* matrix, const bf16* x, const float* squares, float epsilon, int tokens,
                                      void* out, const u8* ahead, int lines_ahead) {
  release_next();
  SumScales& scales = SumScales::of_block();
  const int first_token = TOKENS < 64 ? 0 : blockIdx.z * TOKENS;  // only the largest blocks need more than one pass
  if (TOKENS == 64) tokens = min(TOKENS, tokens - first_token);
  auto row_of = [&](int token) { return first_token + token; };
  BlockRanges::each([&](auto range) {
    using BlockRange = decltype(range);
    const int index = static_cast<int>(blockIdx.x) - BlockRange::FIRST_BLOCK;
    if (index < 0 || index >= BlockRange::BLOCKS) return;
    // A segment's last block overlaps the one before rather than run past the end. Both write the same values.
    const int first_tile = min(BlockRange::FIRST_TILE + index * BlockRange::BLOCK_TILES,
                               BlockRange::Weights::TILES - BlockRange::BLOCK_TILES);
    Block<BlockRange> block(matrix, x, row_of, tokens, first_tile, blockIdx.y);
    block.multiply([&] { scales.fetch_squares(squares, row_of, tokens); });
    const float token_scale = threadIdx.x < tokens ? scales.norm_scale(threadIdx.x, epsilon) : 0.f;
    block.write(out, row_of, BlockRange::Weights::FIRST_TILE + first_tile, token_scale);
  });
  // Prefetch the next matmul's first weights into L2. Memory would otherwise be idle from when the first blocks end
  // until that matmul starts.
  const int thread = (blockIdx.y * gridDim.x + blockIdx.x) * THREADS + threadIdx.x;
  UNROLL_BY(1) for (int line = thread; line < lines_ahead; line += gridDim.x * SPLITS * THREADS) {
    prefetch(ahead + 128 * line);
  }
}
