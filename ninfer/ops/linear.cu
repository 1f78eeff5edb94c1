// The decode matmul. Constants: see _specialise in linear.py.
#include "matmul.cuh"

// Grid (blocks of all shares, SPLITS, tokens / TOKENS). x is [tokens][COLUMNS].
KERNEL(THREADS, BLOCKS_TO_FIT) linear(const u8* matrix, const bf16* x, const float* squares, float epsilon,
                                        int tokens, void* out) {
  release_next();
  const int first_token = blockIdx.z * TOKENS;
  auto row_of = [&](int token) { return first_token + token; };
  Shares::each([&](auto share) {
    using Share = decltype(share);
    const int index = static_cast<int>(blockIdx.x) - Share::FIRST_BLOCK;
    if (index < 0 || index >= Share::BLOCKS) return;
    // A segment's last block overlaps the one before rather than run past the end. Both write the same values.
    const int first_tile = min(Share::FIRST_TILE + index * Share::BLOCK_TILES, Share::Weights::TILES - Share::BLOCK_TILES);
    Block<Share> block(matrix, x, row_of, min(TOKENS, tokens - first_token), first_tile, blockIdx.y);
    block.multiply([&](int token) { return norm_scale(squares, row_of(token), epsilon); });
    block.write(out, row_of, Share::Weights::FIRST_TILE + first_tile);
  });
}
