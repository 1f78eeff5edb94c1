// The logits processors on the CPU: logit bias, penalties and the grammar mask. sampling/reference.py has the reference
// implementation.

// This must match SLOT in ops/slots.py.
typedef struct {
  int32_t known, filled, limit, frozen, length, pending;
  uint64_t seed;
  float temperature, top_p, min_p, presence_penalty, frequency_penalty, repetition_penalty, forced_acceptance;
  int32_t top_k, biased, masked, top_logprobs, stop_tokens[MAX_STOP_TOKENS];
  float confidence;
} Slot;
_Static_assert(sizeof(Slot) == SLOT_BYTES, "Slot has drifted from SLOT");

typedef struct {
  const float* logits;  // [tokens, logits_pitch]
  Count logits_pitch, candidates;
  const int32_t* ids;  // of the candidates, or NULL if each is the token of its index
  Count vocabulary;
  const uint32_t* masks;  // [tokens, vocabulary_rows / 32], or NULL
  const Span* spans;
  Count width, shift;
  const Slot* slots;
  const int32_t* history;
  Count max_context;
  const int32_t* counts;  // [slots, vocabulary_rows]
  const float* biases;    // the same
  Count vocabulary_rows;
  float* out;  // [tokens, out_pitch]
  Count out_pitch;
} Scoring;

// A task is a token.
KERNEL score(const Scoring* a, Count first, Count end) {
  for (Count row = first; row < end; row++) {
    const Span span = a->spans[row / a->width];
    if (row % a->width >= span.count) continue;
    const Slot slot = a->slots[span.slot];
    const Count position = span.start + row % a->width + a->shift, candidates = a->candidates;
    const int32_t *ids = a->ids, *counts = a->counts + span.slot * a->vocabulary_rows;
    const int32_t* drafts = a->history + span.slot * a->max_context + slot.length + 1;
    const Count draft_count = MIN(position, slot.filled) - (slot.length + 1);
    const float* biases = a->biases + span.slot * a->vocabulary_rows;
    float* restrict out = a->out + row * a->out_pitch;

    memcpy(out, a->logits + row * a->logits_pitch, candidates * sizeof(float));
    if (slot.biased)
      for (Count i = 0; i < candidates; i++) out[i] += biases[ids ? ids[i] : i];
    if (slot.presence_penalty || slot.frequency_penalty || slot.repetition_penalty)
      for (Count i = 0; i < candidates; i++) {
        const int32_t token = ids ? ids[i] : i;
        int32_t count = counts[token];
        for (Count draft = 0; draft < draft_count; draft++) count += drafts[draft] == token;
        if (count && slot.repetition_penalty)
          out[i] = out[i] > 0 ? out[i] / slot.repetition_penalty : out[i] * slot.repetition_penalty;
        count &= IN_PROMPT - 1;
        if (count) out[i] -= count * slot.frequency_penalty + slot.presence_penalty;
      }
    const uint32_t* mask = a->masks && slot.masked ? a->masks + row * ((a->vocabulary_rows + 31) / 32) : NULL;
    for (Count i = ids || mask ? 0 : a->vocabulary; i < candidates; i++) {
      const int32_t token = ids ? ids[i] : i;
      if (token >= a->vocabulary || (mask && !(mask[token / 32] >> token % 32 & 1))) out[i] = -INFINITY;
    }
    for (Count i = candidates; i < a->out_pitch; i++) out[i] = -INFINITY;
  }
}
