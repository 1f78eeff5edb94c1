// Conversions, activation functions, counter-based noise, and warp and block reductions. The reductions add in a fixed
// order, which keeps kernels batch-invariant.

using bf16 = u16;  // bits only: arithmetic is done in float

constexpr u32 ALL_LANES = 0xffffffffu;
constexpr u32 PAIR_OF_ONES = 0x3f803f80u;
constexpr float LOG2_E = 1.4426950408889634f;

DEV int lane_index() { return threadIdx.x % 32; }
DEV int warp_index() { return threadIdx.x / 32; }
DEV constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }

DEV float infinity() { return __uint_as_float(0x7f800000u); }
DEV float first_of(u32 pair) { return __uint_as_float(pair << 16); }
DEV float second_of(u32 pair) { return __uint_as_float(pair & 0xffff0000u); }
DEV bf16 to_bf16(float value) { return static_cast<bf16>(pack_pair(value, 0.f)); }

DEV float fast_exp(float x) { return fast_exp2(x * LOG2_E); }
DEV float sigmoid(float x) { return __fdividef(1.f, 1.f + fast_exp(-x)); }
DEV float silu(float x) { return x * sigmoid(x); }

// Range reduction first takes whole turns off without rounding, because the fast sine and cosine instructions are
// accurate only for small angles.
DEV void sine_and_cosine(float angle, float& sine, float& cosine) {
  const float turns = rintf(angle * 0.15915494f);
  __sincosf(fmaf(turns, 1.7484555e-7f, fmaf(turns, -6.2831855f, angle)), &sine, &cosine);
}

// A vector of N consecutive values, aligned so that it takes as few memory accesses as possible.
template <typename T, int N>
struct alignas(N * sizeof(T) % 16 == 0  ? 16
               : N * sizeof(T) % 8 == 0 ? 8
               : N * sizeof(T) % 4 == 0 ? 4
                                        : 2) Packed {
  T items[N];
};

template <int N>
DEV void load(float (&values)[N], const float* from) {
  const auto packed = *reinterpret_cast<const Packed<float, N>*>(from);
  UNROLL for (int i = 0; i < N; i++) values[i] = packed.items[i];
}

template <int N>
DEV void load(float (&values)[N], const bf16* from) {
  if constexpr (N == 1) {
    values[0] = first_of(*from);
  } else {
    const auto pairs = *reinterpret_cast<const Packed<u32, N / 2>*>(from);
    UNROLL for (int i = 0; i < N; i++) values[i] = i % 2 ? second_of(pairs.items[i / 2]) : first_of(pairs.items[i / 2]);
  }
}

template <int N>
DEV void store(float* to, const float (&values)[N]) {
  Packed<float, N> packed;
  UNROLL for (int i = 0; i < N; i++) packed.items[i] = values[i];
  *reinterpret_cast<Packed<float, N>*>(to) = packed;
}

template <int N>
DEV void store(bf16* to, const float (&values)[N]) {
  Packed<u32, N / 2> pairs;
  UNROLL for (int i = 0; i < N / 2; i++) pairs.items[i] = pack_pair(values[2 * i], values[2 * i + 1]);
  *reinterpret_cast<Packed<u32, N / 2>*>(to) = pairs;
}

template <int N>
DEV float dot(const float (&a)[N], const float (&b)[N]) {
  float sum = 0.f;
  UNROLL for (int i = 0; i < N; i++) sum = fmaf(a[i], b[i], sum);
  return sum;
}

// These shuffle reductions work on each aligned group of LANES lanes. Every lane of the warp must take part, and each
// gets its group's result.
template <int LANES = 32, typename T>
DEV T warp_sum(T value) {
  UNROLL for (int distance = 1; distance < LANES; distance *= 2) value += __shfl_xor_sync(ALL_LANES, value, distance);
  return value;
}

template <int LANES = 32, typename T>
DEV T warp_max(T value) {
  UNROLL for (int distance = 1; distance < LANES; distance *= 2) {
    const T other = __shfl_xor_sync(ALL_LANES, value, distance);
    value = other > value ? other : value;
  }
  return value;
}

// This overload is for the keys of `key_of`. One redux instruction finds the largest of 32 words, where shuffles would
// take five steps.
DEV u64 warp_max(u64 key) {
  const u32 high = __reduce_max_sync(ALL_LANES, static_cast<u32>(key >> 32));
  return static_cast<u64>(high) << 32 | __reduce_max_sync(ALL_LANES, key >> 32 == high ? static_cast<u32>(key) : 0u);
}

// Reduces over the block, and every thread must take part. `block_max` is only for values that are not negative.
template <typename T, typename Reduce>
DEV T block_reduce(T value, Reduce reduce_warp) {
  __shared__ T of_warp[32];
  value = reduce_warp(value);
  __syncthreads();  // an earlier reduction may still be reading
  if (lane_index() == 0) of_warp[warp_index()] = value;
  __syncthreads();
  return reduce_warp(lane_index() < blockDim.x / 32 ? of_warp[lane_index()] : T(0));
}

template <typename T>
DEV T block_sum(T value) {
  return block_reduce(value, [](T v) { return warp_sum(v); });
}

template <typename T>
DEV T block_max(T value) {
  return block_reduce(value, [](T v) { return warp_max(v); });
}

struct PrefixSum {
  int before, total;  // the sums over the threads before this one, and over all
};

// An exclusive prefix sum (a scan) over the block. Every thread must take part.
DEV PrefixSum block_prefix_sum(int value) {
  __shared__ int of_warp[32];
  int sum = value;
  UNROLL for (int distance = 1; distance < 32; distance *= 2) {
    const int before = __shfl_sync(ALL_LANES, sum, lane_index() - distance);
    if (lane_index() >= distance) sum += before;
  }
  __syncthreads();  // an earlier scan may still be reading
  if (lane_index() == 31) of_warp[warp_index()] = sum;
  __syncthreads();
  const int of_lane = lane_index() < blockDim.x / 32 ? of_warp[lane_index()] : 0;
  return {sum - value + warp_sum(lane_index() < warp_index() ? of_lane : 0), warp_sum(of_lane)};
}

// Packs a candidate's score and index into one sort key for argmax and top-k. The better candidate has the larger key,
// and no two keys are equal.
DEV u64 key_of(float score, int index) {
  const u32 bits = __float_as_uint(score + 0.f);  // adding zero turns -0 into 0
  return static_cast<u64>(bits >> 31 ? ~bits : bits | 0x80000000u) << 32 | ~static_cast<u32>(index);
}

DEV float score_of(u64 key) {
  const u32 bits = key >> 32;
  return __uint_as_float(bits >> 31 ? bits & 0x7fffffffu : ~bits);
}

DEV int index_of(u64 key) { return ~static_cast<u32>(key); }

// Returns SplitMix64's output for element `index` of the stream `key`. It must match `mix` in noise.py.
DEV u64 mix(u64 key, u64 index) {
  u64 bits = key + (index + 1) * 0x9e3779b97f4a7c15ull;
  bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9ull;
  bits = (bits ^ bits >> 27) * 0x94d049bb133111ebull;
  return bits ^ bits >> 31;
}

// A counter-based uniform number, strictly between 0 and 1. It depends on its arguments alone, so Gumbel-max sampling
// gives the same token in any batch.
DEV float keyed_uniform(u64 seed, int position, int token) {
  return (static_cast<u32>(mix(mix(mix(seed, 0), position), token) >> 41) + 0.5f) * (1.f / (1 << 23));
}

DEV float gumbel_noise(u64 seed, int position, int token) { return -logf(-logf(keyed_uniform(seed, position, token))); }
