// The MoE router's top-k and softmax, and the shared expert's sigmoid gate. moe.py has the reference implementation.

// One warp writes a token's PER_TOKEN experts and their routing weights.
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
  if (lane < PER_TOKEN) {
    choices[lane] = live ? index_of(chosen) : -1;
    weights[lane] = weight / total;
  }
}

// Each block is one warp, and routes one token.
KERNEL(32) route(Logits logits, const Span* spans, int width, int* choices, float* weights, float* shared_weights) {
  release_next();
  const int token = blockIdx.x;
  const bool live = token % width < spans[token / width].count;
  await_previous();
  const float shared_score = logits.at(token, SCORE_COLUMN);
  choose_experts(logits, token, live, choices + token * PER_TOKEN, weights + token * PER_TOKEN);
  if (lane_index() == 0) shared_weights[token] = sigmoid(shared_score);
}
