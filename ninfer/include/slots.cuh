// The device's state for each running request. These types must match those in ops/slots.py, which explains the fields.

constexpr int MAX_STOP_TOKENS = 32;
constexpr int MAX_RANKED = 20;
constexpr int PAGE_TOKENS = 64;
constexpr int IN_PROMPT = 1 << 24;

struct Slot {
  int known, filled, limit, frozen;
  int length, pending;
  u64 seed;
  float temperature, top_p, min_p, presence_penalty, frequency_penalty, repetition_penalty, forced_acceptance;
  int top_k, biased, masked, top_logprobs;
  int stop_tokens[MAX_STOP_TOKENS];
  float confidence;
};

// One sequence's part of a batch: `count` live tokens at positions from `start`. The rest of its row is padding,
// whose results are never used and which must not write to anything that lasts.
struct alignas(16) Span {
  int slot, start, count, pending;
};

// A token's logprob and the top logprobs at its position. It must match RANKING in ops/sampling/logits.py.
struct Ranking {
  float logprob;
  int ids[MAX_RANKED];
  float logprobs[MAX_RANKED];
};

// Offers `token` as the draft for `position`. It is dropped if the token there is already decided.
DEV void offer_draft(Slot& slot, int* history, int position, int token) {
  if (position < slot.known || position > slot.filled || position >= slot.limit) return;
  history[position] = token;
  slot.filled = position + 1;
}
