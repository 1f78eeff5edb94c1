// Cross-entropy for perplexity: the negative log-probability of each token of a text. `token_losses` in losses.py sets
// the constants and explains the arguments.

// Calls use(logit) for this thread's part of a row. Rows are padded to whole tiles, so reading eight at a time is safe.
template <typename Use>
DEV void each_logit(Logits logits, int row, Use use) {
  for (int first = 8 * threadIdx.x; first < CANDIDATES; first += 8 * blockDim.x) {
    float values[8];
    logits.read(values, row, first);
    UNROLL for (int i = 0; i < 8; i++) {
      if (first + i < CANDIDATES) use(values[i]);
    }
  }
}

// Each block computes the log-sum-exp of one row.
KERNEL(1024) token_losses(Logits logits, const int* targets, float* losses) {
  release_next();
  await_previous();
  const int row = blockIdx.x;
  const float target = logits.at(row, targets[row]);
  float lead = 0.f;  // of the best logit over the target's
  each_logit(logits, row, [&](float logit) { lead = fmaxf(lead, logit - target); });
  lead = block_max(lead);
  float mass = 0.f;
  each_logit(logits, row, [&](float logit) { mass += fast_exp(logit - target - lead); });
  mass = block_sum(mass);
  if (threadIdx.x == 0) losses[row] = lead + logf(mass);
}
