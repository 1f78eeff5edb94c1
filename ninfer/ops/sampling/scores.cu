// The logits processors: logit bias, penalties and the grammar mask. sampling/cuda.py sets the constants, and `score`
// in sampling/op.py explains the arguments.
#include "scores.cuh"

// Each warp has one chunk, with eight scores in each lane. The grid is (CHUNKS / 8, tokens).
KERNEL(256) score(Logits logits, const int* ids, int vocabulary, const u32* masks, const Span* spans, int width,
                  int shift, const Slot* slots, const int* history, int max_context, const int* counts,
                  const float* biases, float* scores, Summary* summaries) {
  release_next();
  await_previous();
  const int row = blockIdx.y, chunk = blockIdx.x * 8 + warp_index(), first = chunk * CHUNK + 8 * lane_index();
  const Span span = spans[row / width];
  if (chunk >= CHUNKS || row % width >= span.count) return;
  const Slot& slot = slots[span.slot];

  float values[8] = {};
  int tokens[8];
  if (first < CANDIDATES) logits.read(values, row, first);
  UNROLL for (int i = 0; i < 8; i++) {
    const int candidate = min(first + i, CANDIDATES - 1);
    tokens[i] = ids ? ids[candidate] : candidate;
  }
  if (slot.biased) {
    UNROLL for (int i = 0; i < 8; i++) values[i] += biases[span.slot * VOCABULARY_ROWS + tokens[i]];
  }
  if (slot.presence_penalty != 0.f || slot.frequency_penalty != 0.f || slot.repetition_penalty != 0.f) {
    int seen[8];
    UNROLL for (int i = 0; i < 8; i++) seen[i] = counts[span.slot * VOCABULARY_ROWS + tokens[i]];
    const int drafts_end = min(span.start + row % width + shift, slot.filled);
    for (int position = slot.length + 1; position < drafts_end; position++) {
      const int draft = history[span.slot * max_context + position];
      UNROLL for (int i = 0; i < 8; i++) seen[i] += tokens[i] == draft;
    }
    const float repetition = slot.repetition_penalty;
    UNROLL for (int i = 0; i < 8; i++) {
      if (seen[i] && repetition != 0.f) values[i] = values[i] > 0.f ? values[i] / repetition : values[i] * repetition;
      const int outputs = seen[i] & (IN_PROMPT - 1);
      values[i] -= outputs * slot.frequency_penalty + (outputs ? slot.presence_penalty : 0.f);
    }
  }

  const u32* mask = masks && slot.masked ? masks + row * ceil_div(VOCABULARY_ROWS, 32) : nullptr;
  u64 best = 0;
  UNROLL for (int i = 0; i < 8; i++) {
    const bool allowed =
        first + i < CANDIDATES && tokens[i] < vocabulary && (!mask || mask[tokens[i] / 32] >> tokens[i] % 32 & 1);
    if (!allowed) values[i] = -infinity();
    else if (values[i] != values[i]) values[i] = infinity();  // NaN must win, so that the sampler reports it
    const u64 key = key_of(values[i], first + i);
    best = key > best ? key : best;
  }
  best = warp_max(best);
  float mass = 0.f;
  UNROLL for (int i = 0; i < 8; i++) mass += values[i] > -infinity() ? fast_exp(values[i] - score_of(best)) : 0.f;
  mass = warp_sum(mass);
  store(scores + static_cast<u64>(row) * CHUNKS * CHUNK + first, values);
  if (lane_index() == 0) summaries[row * CHUNKS + chunk] = {best, mass};
}
