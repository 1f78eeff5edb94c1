// Some pairs of token and expert that share their expert: places first..first + count of the order by expert.
struct alignas(16) Group {
  int expert, first, count;
};
