// What comes before the experts' matmuls. Defined in moe.py.

// For one warp. Writes a token's PER_TOKEN choices and their weights.
DEV void choose_experts(Logits logits, int token, bool live, int* choices, float* weights) {
  static_assert(PER_TOKEN <= 32, "lane i keeps the i-th choice");
  constexpr int PER_LANE = ceil_div(EXPERTS, 32);
  const int lane = lane_index();
  u64 keys[PER_LANE], chosen = 0;  // any logits, even NaN, give distinct keys, and so valid experts
  UNROLL for (int i = 0; i < PER_LANE; i++) {
    const int expert = 32 * i + lane;
    keys[i] = expert < EXPERTS ? key_of(logits.at(token, expert), expert) : 0;
  }
  UNROLL_BY(1) for (int rank = 0; rank < PER_TOKEN; rank++) {
    u64 best = 0;
    UNROLL for (int i = 0; i < PER_LANE; i++) best = keys[i] > best ? keys[i] : best;
    best = warp_max(best);
    UNROLL for (int i = 0; i < PER_LANE; i++) keys[i] = index_of(keys[i]) == index_of(best) ? 0 : keys[i];
    if (lane == rank) chosen = best;
  }
  const float top = score_of(__shfl_sync(ALL_LANES, chosen, 0));
  const float weight = lane < PER_TOKEN ? fast_exp(score_of(chosen) - top) : 0.f, total = warp_sum(weight);
  if (lane < PER_TOKEN) choices[lane] = live ? index_of(chosen) : -1, weights[lane] = weight / total;
}

// Grid (tokens, 1 + FEATURES / 512). A token's first block chooses its experts. The others gate the shared expert's
// output, four features for each thread, into the last row of terms [tokens][PER_TOKEN + 1][FEATURES].
KERNEL(128) route(Logits logits, Shared shared, const Span* spans, int width, int* choices, float* weights, float* terms) {
  release_next();
  await_previous();
  const int token = blockIdx.x;
  if (blockIdx.y == 0) {
    const bool live = token % width < spans[token / width].count;
    if (warp_index() == 0) choose_experts(logits, token, live, choices + token * PER_TOKEN, weights + token * PER_TOKEN);
  } else if (const int feature = 4 * ((blockIdx.y - 1) * 128 + threadIdx.x); feature < FEATURES) {
    const float gate = sigmoid(logits.at(token, SCORE_COLUMN));
    float values[4];
    shared.read(values, token, feature);
    UNROLL for (int i = 0; i < 4; i++) values[i] *= gate;
    store(terms + (static_cast<u64>(token) * (PER_TOKEN + 1) + PER_TOKEN) * FEATURES + feature, values);
  }
}
