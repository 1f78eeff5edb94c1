// The logits processors leave a summary of each chunk of scores, so that the sampler can skip the chunks that cannot
// matter.

constexpr int CHUNK = 256;  // scores that one warp summarises

struct alignas(16) Summary {
  u64 best;    // the key of the best score
  float mass;  // sum of exp(score - best score)
};
