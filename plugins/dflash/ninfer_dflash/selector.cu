// DFlash2's selector picks one path of drafts through each position's top candidates. Each block has one sequence, and
// each warp one candidate. selector.py has the reference implementation.

constexpr int PER_LANE = RANK / 32;

KERNEL(32 * CANDIDATES) select_path(const Ranking* ranked, Rows rows, const bf16* predecessors, const bf16* successors,
                                    const Span* spans, int width, const Slot* slots, const int* history,
                                    int max_context, int* path) {
  __shared__ float totals[2][CANDIDATES];  // double-buffered, so that one barrier a row is enough
  release_next();
  await_previous();
  const Span span = spans[blockIdx.x];
  if (span.count == 0) return;
  const Slot& slot = slots[span.slot];
  const int element = lane_index() * PER_LANE;
  int chosen = history[span.slot * max_context + span.start];
  if (threadIdx.x == 0) path[blockIdx.x * width] = chosen;

  for (int index = 1; index < span.count; index++) {
    const int token = blockIdx.x * width + index, candidate = ranked[token].ids[warp_index()];
    float wanted[PER_LANE], row[PER_LANE], offered[PER_LANE];
    load(wanted, predecessors + static_cast<u64>(chosen) * RANK + element);
    load(offered, successors + static_cast<u64>(max(candidate, 0)) * RANK + element);
    rows.read(row, token, element);
    UNROLL for (int i = 0; i < PER_LANE; i++) wanted[i] *= row[i];
    float total = ranked[token].logprobs[warp_index()] + warp_sum(dot(wanted, offered));
    if (slot.temperature > 0.f)
      total = total / slot.temperature + gumbel_noise(slot.seed, span.start + index, candidate);
    if (lane_index() == 0) totals[index % 2][warp_index()] = candidate < 0 ? -infinity() : total;
    __syncthreads();
    int best = 0;
    for (int other = 1; other < CANDIDATES; other++)
      if (totals[index % 2][other] > totals[index % 2][best]) best = other;
    chosen = max(ranked[token].ids[best], 0);
    if (threadIdx.x == 0) path[token] = chosen;
  }
}
