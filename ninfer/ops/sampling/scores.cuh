// What the kernel that scores logits leaves for those that choose among them.

constexpr int CHUNK = 256;  // scores that one warp summarises

struct alignas(16) Summary {
  u64 best;    // key
  float mass;  // sum of exp(score - best score)
};
