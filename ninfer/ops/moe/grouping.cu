// Prepares the MoE grouped GEMM: sorts the (token, expert) pairs by expert, and cuts them into groups. See expert_mlps
// in moe/op.py.
#include "grouping.cuh"

// Calls visit(pair, expert) for each pair that has an expert. The loads are issued ahead of the visits, to hide their
// latency.
template <typename Visit>
DEV void each_pair(const int* choices, int pairs, Visit visit) {
  constexpr int IN_FLIGHT = 8;
  UNROLL_BY(1) for (int first = threadIdx.x; first < pairs; first += IN_FLIGHT * blockDim.x) {
    int experts[IN_FLIGHT];
    UNROLL for (int i = 0; i < IN_FLIGHT; i++) {
      experts[i] = first + i * blockDim.x < pairs ? choices[first + i * blockDim.x] : -1;
    }
    UNROLL for (int i = 0; i < IN_FLIGHT; i++) {
      if (experts[i] >= 0) visit(first + i * blockDim.x, experts[i]);
    }
  }
}

// This is a counting sort, with a thread for each expert. Every block counts all pairs, but places only those of its
// own experts, since scattered writes are the slow part. The number of blocks is a power of two. An expert's pairs come
// in no fixed order, which changes no pair's result. Groups that are not needed get a count of 0.
KERNEL(1024) group_pairs(const int* choices, int pairs, int experts, int group_size, int most_groups, Group* groups,
                         int* order) {
  __shared__ int places[1024];
  release_next();
  places[threadIdx.x] = 0;
  await_previous();
  if (blockIdx.x == 0)
    for (int group = threadIdx.x; group < most_groups; group += blockDim.x) groups[group].count = 0;
  __syncthreads();
  each_pair(choices, pairs, [&](int, int expert) { atomicAdd(&places[expert], 1); });
  __syncthreads();

  const int expert = threadIdx.x, count = expert < experts ? places[expert] : 0;
  const int first = block_prefix_sum(count).before;
  Group* mine = groups + block_prefix_sum(ceil_div(count, group_size)).before;
  if (blockIdx.x == 0)
    for (int done = 0; done < count; done += group_size)
      *mine++ = {expert, first + done, min(group_size, count - done)};
  places[expert] = first;
  __syncthreads();
  each_pair(choices, pairs, [&](int pair, int expert) {
    if ((expert & gridDim.x - 1) == blockIdx.x) order[atomicAdd(&places[expert], 1)] = pair;
  });
}
