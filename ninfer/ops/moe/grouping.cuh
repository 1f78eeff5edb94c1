// One group of the MoE grouped GEMM: (token, expert) pairs that have the same expert. They are the places first..first
// + count of the order sorted by expert.
struct alignas(16) Group {
  int expert, first, count;
};
