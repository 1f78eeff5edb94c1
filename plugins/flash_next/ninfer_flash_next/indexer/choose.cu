// The indexer's scores and its top-k. reference.py has the reference implementation, and cuda.py sets the constants.
//
// Both kernels serve a slab: the `slab` tokens from index `first` on of each sequence. `scores` is
// [sequences][slab][pitch]. A token with no more than MOST complete blocks needs neither kernel.
constexpr int PAGE_BLOCKS = PAGE_TOKENS / BLOCK;
static_assert(PAGE_BLOCKS == 16 && HEADS == 4, "an mma takes a page's keys and two tokens' queries");

DEV int complete_blocks(const Span& span, int index) { return (span.start + index + 1) / BLOCK; }

// The grid is (any, slab / GROUP_TOKENS, sequences). A warp holds a page's keys in registers while it scores them for
// the group's tokens. A dot product may take its terms in any order, so a lane loads 16 consecutive bytes at a time.
KERNEL(128) score_blocks(const Span* spans, int width, int first, int slab, float* scores, int pitch,
                         const bf16* queries, const bf16* keys, const int* page_table, int table_pitch) {
  release_next();
  const Span span = spans[blockIdx.z];
  const int begin = first + blockIdx.y * GROUP_TOKENS, end = min(min(begin + GROUP_TOKENS, first + slab), span.count);
  const int blocks = complete_blocks(span, end - 1), row = lane_index() / 4, column = lane_index() % 4;
  await_previous();
  if (begin >= end || blocks <= MOST) return;
  using Chunk = Packed<u32, 4>;
  UNROLL_BY(1) for (int run = blockIdx.x * 4 + warp_index(); run * PAGE_BLOCKS < blocks; run += 4 * gridDim.x) {
    const u64 page = page_table[span.slot * table_pitch + run];
    const Chunk* mine = reinterpret_cast<const Chunk*>(keys + (page * PAGE_BLOCKS + row) * DIM) + column;
    Chunk held[2][DIM / 32];
    UNROLL for (int i = 0; i < DIM / 16; i++) held[i % 2][i / 2] = mine[i % 2 * DIM + i / 2 * 4];
    UNROLL_BY(2) for (int index = begin; index < end; index += 2) {
      const u64 token = blockIdx.z * width + min(index + row / HEADS, end - 1);
      const Chunk* query = reinterpret_cast<const Chunk*>(queries + (token * HEADS + row % HEADS) * DIM) + column;
      float sums[4] = {};
      UNROLL for (int k = 0; k < DIM / 32; k++) {
        const Chunk b = query[4 * k];
        UNROLL for (int p = 0; p < 4; p += 2) {
          const u32 a[4] = {held[0][k].items[p], held[1][k].items[p], held[0][k].items[p + 1], held[1][k].items[p + 1]};
          mma(sums, a, b.items[p], b.items[p + 1]);
        }
      }
      // A pair of lanes has a token's four heads for two keys, and each lane keeps one of the keys.
      const float upper = warp_sum<2>(fmaxf(sums[0], 0.f) + fmaxf(sums[1], 0.f));
      const float lower = warp_sum<2>(fmaxf(sums[2], 0.f) + fmaxf(sums[3], 0.f));
      const u64 out_row = blockIdx.z * slab + index - first + column / 2;
      if (index + column / 2 < end)
        scores[out_row * pitch + run * PAGE_BLOCKS + row + column % 2 * 8] = column % 2 ? lower : upper;
    }
  }
}

// Calls visit(rank) for this thread's share of the blocks. A rank is a score's 31 bits, which order as the score does
// since it is not negative, and then 24 bits that fall as the block's index rises. So no two ranks are equal.
constexpr int INDEX_BITS = 24, RANK_BITS = 55, INDEX_MASK = (1 << INDEX_BITS) - 1;

template <typename Visit>
DEV void each_rank(const float* scores, int blocks, Visit visit) {
  constexpr int IN_FLIGHT = 4;
  UNROLL_BY(1) for (int start = 4 * threadIdx.x; start < blocks; start += 4 * THREADS * IN_FLIGHT) {
    float values[IN_FLIGHT][4];
    UNROLL for (int k = 0; k < IN_FLIGHT; k++) {
      if (start + 4 * THREADS * k < blocks) load(values[k], scores + start + 4 * THREADS * k);
    }
    UNROLL for (int i = 0; i < 4 * IN_FLIGHT; i++) {
      const int block = start + 4 * THREADS * (i / 4) + i % 4;
      if (block >= blocks) break;
      visit(static_cast<u64>(__float_as_uint(values[i / 4][i % 4]) & 0x7fffffff) << INDEX_BITS | INDEX_MASK - block);
    }
  }
}

// Radix select. Each pass counts one more digit of the ranks that share the digits so far, and finds the digit of the
// MOST-th best. It ends when all ranks with those digits are wanted, which without ties takes two or three passes. The
// grid is (slab, sequences).
KERNEL(THREADS) select_blocks(const Span* spans, int width, int first, int slab, const float* scores, int pitch,
                              int* chosen) {
  constexpr int DIGIT_BITS = 11, DIGITS = 1 << DIGIT_BITS, THREAD_DIGITS = DIGITS / THREADS;
  __shared__ int counts[DIGITS], found_digit, still_wanted;
  release_next();
  const Span span = spans[blockIdx.y];
  const int index = first + blockIdx.x, blocks = complete_blocks(span, index);
  await_previous();
  if (index >= span.count || blocks <= MOST) return;
  scores += static_cast<u64>(blockIdx.y * slab + blockIdx.x) * pitch;

  u64 prefix = 0;
  int shift = RANK_BITS;
  const int my_top = DIGITS - 1 - threadIdx.x * THREAD_DIGITS;  // threads have the digits in falling order
  UNROLL_BY(1) for (int wanted = MOST; wanted > 0;) {
    shift -= DIGIT_BITS;
    UNROLL for (int i = 0; i < THREAD_DIGITS; i++) counts[my_top - i] = 0;
    __syncthreads();
    each_rank(scores, blocks, [&](u64 rank) {
      if (rank >> shift >> DIGIT_BITS == prefix) atomicAdd(counts + (rank >> shift) % DIGITS, 1);
    });
    __syncthreads();
    int mine = 0;
    UNROLL for (int i = 0; i < THREAD_DIGITS; i++) mine += counts[my_top - i];
    int left = wanted - block_prefix_sum(mine).before;
    UNROLL_BY(1) for (int digit = my_top; left > 0 && digit > my_top - THREAD_DIGITS; left -= counts[digit--]) {
      if (left > counts[digit]) continue;
      found_digit = digit;
      still_wanted = left == counts[digit] ? 0 : left;
    }
    __syncthreads();
    prefix = prefix << DIGIT_BITS | found_digit;
    wanted = still_wanted;
  }

  int mine = 0;
  each_rank(scores, blocks, [&](u64 rank) { mine += rank >> shift >= prefix; });
  int* out = chosen + static_cast<u64>(blockIdx.y * width + index) * MOST + block_prefix_sum(mine).before;
  if (mine == 0) return;
  each_rank(scores, blocks, [&](u64 rank) {
    if (rank >> shift >= prefix) *out++ = INDEX_MASK - (rank & INDEX_MASK);
  });
}
