// The kernel of the fused weight-only matmul, for wide rounds and short prefill chunks. linear/cuda.py sets the
// constants.
#include "wide_matmul.cuh"

// The grid is (tokens / TOKENS, blocks of all BlockRanges, SPLITS), so blocks with the same weights run together and
// find them in L2. x is [tokens][COLUMNS], and comes with `squares` if its RMSNorm is deferred. `out` has a row for
// each token and split.
KERNEL(THREADS, BLOCKS_TO_FIT) wide_linear(const u8* matrix, const bf16* x, const float* squares, float epsilon,
                                           int tokens, Output* out) {
  __shared__ float token_scales[TOKENS];
  release_next();
  const int first_token = blockIdx.x * TOKENS, my_tokens = min(TOKENS, tokens - first_token);
  BlockRanges::each([&](auto range) {
    using BlockRange = decltype(range);
    const int index = static_cast<int>(blockIdx.y) - BlockRange::FIRST_BLOCK;
    if (index < 0 || index >= BlockRange::BLOCKS) return;
    // A segment's last block overlaps the one before rather than run past the end. Both write the same values.
    const int first_tile = min(BlockRange::FIRST_TILE + index * BlockRange::BLOCK_TILES,
                               BlockRange::Weights::TILES - BlockRange::BLOCK_TILES);
    Block<BlockRange> block(
        matrix, x, [&](int token) { return first_token + token; }, my_tokens, first_tile, blockIdx.z);
    block.multiply([&] {
      if (threadIdx.x >= my_tokens) return;
      const float* mine = squares + (first_token + threadIdx.x) * SQUARE_PARTS;
      token_scales[threadIdx.x] = inverse_rms(reinterpret_cast<const Packed<float, 4>*>(mine), epsilon);
    });
    auto output_row = [&](int token) { return (first_token + token) * SPLITS + blockIdx.z; };
    block.write(out, output_row, BlockRange::Weights::FIRST_TILE + first_tile, matrix, first_tile, token_scales);
  });
}
