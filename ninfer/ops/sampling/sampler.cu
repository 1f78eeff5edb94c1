// Gumbel-max sampling with top-k, top-p and min-p, and top logprobs. Each block has one row of scores. sampling/cuda.py
// sets the constants, and Scores in sampling/op.py explains the arguments.
//
// Top-k and top-p need no sort. Both ask for the largest key at which the weights from the top reach a target, and
// radix select finds it. The weights are integers, so their sums do not depend on the order of the atomic adds.
#include "scores.cuh"

constexpr int LISTED = 1024;  // candidates that fit shared memory

// At this many temperatures below the best score, a candidate's integer weight is 0, and no Gumbel noise can lift it to
// the top.
constexpr float NEGLIGIBLE = 23.f;

// A histogram bin of radix select, for the items that have one value of a key's current digit. The weight is two words,
// because shared memory adds 32 bits atomically in hardware, and 64 only by retrying.
struct Bin {
  u32 low, high, items;

  DEV void add(u32 weight) {
    if (atomicAdd(&low, weight) + weight < weight) atomicAdd(&high, 1u);
    atomicAdd(&items, 1u);
  }
  DEV u64 weight() const { return static_cast<u64>(high) << 32 | low; }
};

// Radix select: returns a threshold that keeps the fewest best keys whose weights reach `target`, or that keeps all if
// they never do. each(visit) must call visit(key, weight) for this thread's part of the items.
template <typename Each>
DEV u64 find_threshold(Each each, u64 target) {
  __shared__ Bin histogram[256];
  __shared__ u64 reached_above;
  __shared__ int found;
  u64 prefix = 0;
  for (int shift = 56; shift >= 0; shift -= 8) {
    __syncthreads();
    if (threadIdx.x < 256) histogram[threadIdx.x] = {};
    if (threadIdx.x == 0) found = -1;
    __syncthreads();
    each([&](u64 key, u32 weight) {
      if (weight && (key ^ prefix) >> shift < 256) histogram[key >> shift & 255].add(weight);
    });
    __syncthreads();
    if (warp_index() == 0) {  // lane 0 has the eight highest digits
      const int top = 255 - 8 * lane_index();
      u64 mine = 0;
      UNROLL for (int i = 0; i < 8; i++) mine += histogram[top - i].weight();
      u64 above = mine;
      UNROLL for (int distance = 1; distance < 32; distance *= 2) {
        const u64 before = __shfl_sync(ALL_LANES, above, lane_index() - distance);
        if (lane_index() >= distance) above += before;
      }
      above -= mine;
      UNROLL for (int i = 0; i < 8; i++) {
        const u64 here = histogram[top - i].weight();
        if (above < target && above + here >= target) {
          found = top - i;
          reached_above = above;
        }
        above += here;
      }
    }
    __syncthreads();
    if (found < 0) break;
    prefix |= static_cast<u64>(found) << shift;
    target -= reached_above;
    if (histogram[found].weight() == target || histogram[found].items == 1) break;
  }
  return prefix;
}

// The candidates of a row that may be chosen. As a rule they are few enough to be listed in shared memory.
struct Candidates {
  const float* scores;
  const Summary* summaries;
  u64 floor;  // the lowest key that is kept
  const u64* list;
  int count;

  DEV u64 best() const {
    u64 key = 0;
    for (int chunk = threadIdx.x; chunk < CHUNKS; chunk += THREADS)
      key = summaries[chunk].best > key ? summaries[chunk].best : key;
    return block_max(key);
  }

  // Returns the softmax denominator, the sum of exp(score - top) over the row.
  DEV float mass(float top) const {
    float sum = 0.f;
    for (int chunk = threadIdx.x; chunk < CHUNKS; chunk += THREADS)
      sum += summaries[chunk].mass * fast_exp(score_of(summaries[chunk].best) - top);
    return block_sum(sum);
  }

  // Keeps the `top_k` best candidates, or all if that is 0, and of those only the allowed ones that score at least
  // `lowest`.
  DEV void keep_best(int top_k, float lowest) {
    __shared__ u64 listed[LISTED];
    __shared__ int listed_count;
    floor = key_of(fmaxf(lowest, -3.4e38f), 0x7fffffff);
    if (top_k && top_k < CHUNKS) {  // the k best scores are at least as good as the k-th best chunk's best
      raise_floor(find_threshold(
          [&](auto visit) {
            for (int chunk = threadIdx.x; chunk < CHUNKS; chunk += THREADS) visit(summaries[chunk].best, 1);
          },
          top_k));
    }
    if (threadIdx.x == 0) listed_count = 0;
    __syncthreads();
    each_in_row([&](u64 key) {
      if (const int place = atomicAdd(&listed_count, 1); place < LISTED) listed[place] = key;
    });
    __syncthreads();
    list = listed;
    count = listed_count;
    if (top_k && top_k < count)
      raise_floor(find_threshold([&](auto visit) { each([&](u64 key) { visit(key, 1); }); }, top_k));
  }

  DEV void raise_floor(u64 key) { floor = key > floor ? key : floor; }

  // Calls visit(key) for this thread's part of the candidates, in no fixed order.
  template <typename Visit>
  DEV void each(Visit visit) const {
    if (count > LISTED) return each_in_row(visit);
    for (int place = threadIdx.x; place < count; place += THREADS)
      if (list[place] >= floor) visit(list[place]);
  }

  template <typename Visit>
  DEV void each_in_row(Visit visit) const {
    constexpr int WARPS = THREADS / 32;
    for (int base = warp_index(); base < CHUNKS; base += 32 * WARPS) {  // each lane asks about one chunk
      const int asked = base + lane_index() * WARPS;
      u32 promising = warp_sum(asked < CHUNKS && summaries[asked].best >= floor ? 1u << lane_index() : 0u);
      for (; promising; promising &= promising - 1) {
        const int first = (base + (__ffs(promising) - 1) * WARPS) * CHUNK + 8 * lane_index();
        float values[8];
        load(values, scores + first);
        UNROLL for (int i = 0; i < 8; i++) {
          if (const u64 key = key_of(values[i], first + i); key >= floor) visit(key);
        }
      }
    }
  }
};

DEV Candidates candidates_of_row(const float* scores, const Summary* summaries) {
  return {scores + static_cast<u64>(blockIdx.x) * CHUNKS * CHUNK, summaries + blockIdx.x * CHUNKS};
}

// Writes each row's token: the argmax of its scaled scores plus Gumbel noise, or the plain argmax at temperature 0. A
// row whose best score is not finite gets -1.
KERNEL(THREADS) sample(const float* scores, const Summary* summaries, const int* ids, const Span* spans, int width,
                       int shift, const Slot* slots, int* out) {
  release_next();
  await_previous();
  const Span span = spans[blockIdx.x / width];
  if (blockIdx.x % width >= span.count) return;
  const Slot& slot = slots[span.slot];
  auto token_of = [&](u64 key) { return ids ? ids[index_of(key)] : index_of(key); };

  Candidates candidates = candidates_of_row(scores, summaries);
  u64 winner = candidates.best();
  const float top = score_of(winner), temperature = slot.temperature;
  const bool sound = fabsf(top) < infinity();
  if (sound && temperature > 0.f) {
    auto scaled = [&](u64 key) { return (score_of(key) - top) / temperature; };
    candidates.keep_best(slot.top_k, top + temperature * fmaxf(-NEGLIGIBLE, logf(slot.min_p)));
    if (slot.top_p < 1.f) {
      auto weight = [&](u64 key) { return static_cast<u32>(fast_exp(scaled(key)) * 0x1p31f); };
      u64 mass = 0;
      candidates.each([&](u64 key) { mass += weight(key); });
      const u64 target = static_cast<u64>(static_cast<double>(block_sum(mass)) * slot.top_p) + 1;
      candidates.raise_floor(
          find_threshold([&](auto visit) { candidates.each([&](u64 key) { visit(key, weight(key)); }); }, target));
    }
    const int position = span.start + blockIdx.x % width + shift;
    winner = 0;
    candidates.each([&](u64 key) {
      const u64 noisy = key_of(scaled(key) + gumbel_noise(slot.seed, position, token_of(key)), index_of(key));
      winner = noisy > winner ? noisy : winner;
    });
    winner = block_max(winner);
  }
  if (threadIdx.x == 0) out[blockIdx.x] = sound ? token_of(winner) : -1;
}

// Writes each row's `count` top logprobs. With a negative `count`, it ranks as many as the slot asks for, and also
// gives the logprob of the token in the history.
KERNEL(THREADS) rank(const float* scores, const Summary* summaries, const int* ids, const Span* spans, int width,
                     int shift, const Slot* slots, int count, const int* history, int max_context, Ranking* out) {
  __shared__ u64 kept[MAX_RANKED];
  __shared__ int kept_count;
  release_next();
  await_previous();
  const Span span = spans[blockIdx.x / width];
  if (blockIdx.x % width >= span.count) return;
  const int wanted = count < 0 ? slots[span.slot].top_logprobs : count;
  if (wanted < 0) return;

  Candidates candidates = candidates_of_row(scores, summaries);
  const float top = score_of(candidates.best());
  if (threadIdx.x == 0) kept_count = 0;
  const float log_mass = logf(candidates.mass(top));
  if (wanted) {
    candidates.keep_best(wanted, -infinity());
    candidates.each([&](u64 key) { kept[atomicAdd(&kept_count, 1)] = key; });
  }
  __syncthreads();

  Ranking& ranking = out[blockIdx.x];
  if (threadIdx.x < kept_count) {
    const u64 key = kept[threadIdx.x];
    int place = 0;
    for (int other = 0; other < kept_count; other++) place += kept[other] > key;
    ranking.ids[place] = ids ? ids[index_of(key)] : index_of(key);
    ranking.logprobs[place] = score_of(key) - top - log_mass;
  } else if (threadIdx.x < MAX_RANKED) {
    ranking.ids[threadIdx.x] = -1;
  }
  if (count < 0 && threadIdx.x == 0) {
    const int token = history[span.slot * max_context + span.start + blockIdx.x % width + shift];
    ranking.logprob = candidates.scores[token] - top - log_mass;
  }
}

// Notes a drafter's confidence, which is the probability of its best token at `index`. Each block has one sequence.
KERNEL(THREADS) note_confidence(const Summary* summaries, const Span* spans, int width, int index, Slot* slots) {
  release_next();
  await_previous();
  const Span span = spans[blockIdx.x];
  if (index >= span.count) return;
  const Candidates candidates = {nullptr, summaries + (blockIdx.x * width + index) * CHUNKS};
  const float top = score_of(candidates.best()), mass = candidates.mass(top);
  if (threadIdx.x == 0 && fabsf(top) < infinity()) slots[span.slot].confidence = 1.f / mass;
}
