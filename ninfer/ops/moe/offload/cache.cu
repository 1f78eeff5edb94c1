// The GPU's side of the expert cache. Between a layer's routing and its matmuls, `locate_experts` looks the chosen
// experts up and gives slots to those that are missing, and `fetch_experts` copies them in from pinned RAM. So a round
// never waits for the host. Experts are numbered through all layers, and slots through all pools.
constexpr int EMPTY = -1;

// A slot that may be taken if it still holds this expert, with this count of uses. policy.py ranks them.
struct alignas(16) Victim {
  int slot, expert;
  u32 uses;
};

// A pool's victims follow this header.
struct alignas(16) VictimList {
  int next, length;

  DEV Victim at(int index) const { return reinterpret_cast<const Victim*>(this + 1)[index]; }
};

// This must match _COUNTERS in cache.py. An expert counts once for each layer of a round, however many tokens chose it.
struct Counters {
  u64 reads, misses, round_bytes, prefill_bytes;
  float forced_hit_rate;  // for benchmarks: 0 keeps the model's routing, -1 routes uniformly, and else it is 1 + rate
};

// The first record of a list of copies has their number as its source.
struct alignas(16) Copy {
  u64 source, target;
};

// Replaces the routing with a random one. A token's r-th choice is among the experts that equal r modulo `per_token`,
// so it has none twice. From a random start, it takes the first that is cached or that is not, as the rate has it.
DEV int forced_choice(int pair, int per_token, int experts, const bool* cached, const Counters& counters) {
  const int rank = pair % per_token, options = ceil_div(experts - rank, per_token);
  const int start = mix(counters.reads, pair) % options;
  const bool wanted = keyed_uniform(counters.reads, 0, pair) < counters.forced_hit_rate - 1;
  for (int step = 0; step < options && counters.forced_hit_rate > 0; step++) {
    if (const int expert = (start + step) % options * per_token + rank; cached[expert] == wanted) return expert;
  }
  return start * per_token + rank;
}

// One block, with a thread for each of the layer's experts, writes `addresses`: a slot, else the expert's place in
// `ram`, and 0 if no token chose it. `pool` is where the pool's slot `first_slot` lies. Only a round `admits` experts
// and counts their uses, since a prompt would flush the cache.
KERNEL(1024) locate_experts(int* choices, int pairs, int per_token, int first_expert, int experts, int expert_bytes,
                            const u8* ram, u8* pool, int first_slot, int admits, int* slot_of, u32* uses, int* owners,
                            VictimList* victims, Counters* counters, u64* addresses, Copy* copies) {
  __shared__ bool chosen[1024], cached[1024];
  __shared__ int given[1024];  // the slot for each miss, in their order
  release_next();
  const int thread = threadIdx.x, expert = first_expert + thread;
  chosen[thread] = false;
  given[thread] = EMPTY;
  await_previous();
  int slot = thread < experts ? slot_of[expert] : EMPTY, choice = thread < pairs ? choices[thread] : -1;
  const u32 used = thread < experts ? uses[expert] : 0;
  const int next = victims->next, length = admits ? victims->length : 0;
  const Counters before = *counters;
  cached[thread] = slot != EMPTY;
  __syncthreads();
  const Victim victim = next + thread < length ? victims->at(next + thread) : Victim{EMPTY};
  for (int pair = thread; pair < pairs; pair += blockDim.x) {
    if (pair != thread) choice = choices[pair];
    if (choice < 0) continue;
    if (admits && before.forced_hit_rate)
      choices[pair] = choice = forced_choice(pair, per_token, experts, cached, before);
    chosen[choice] = true;
  }
  __syncthreads();

  const bool missing = chosen[thread] && slot == EMPTY;
  if (admits && chosen[thread]) uses[expert] = used + 1;  // which also protects it from the eviction below
  const auto [place, totals] = block_prefix_sum(chosen[thread] << 16 | missing);
  const int misses = totals & 0xffff, miss = place & 0xffff;
  int admitted = 0;
  if (misses > 0 && next < length) {
    const bool unchanged = victim.slot != EMPTY && owners[victim.slot] == victim.expert &&
                           (victim.expert == EMPTY || uses[victim.expert] == victim.uses);
    const auto [taker, available] = block_prefix_sum(unchanged);
    admitted = min(misses, available);
    if (unchanged && taker < misses) {
      given[taker] = victim.slot;
      if (victim.expert != EMPTY) slot_of[victim.expert] = EMPTY;
    }
    if (available < misses ? thread == blockDim.x - 1 : unchanged && taker == misses - 1) {
      victims->next = next + thread + 1;
    }
    __syncthreads();
  }

  const u64 in_ram = reinterpret_cast<u64>(ram) + static_cast<u64>(thread) * expert_bytes;
  if (missing) slot = given[miss];
  const u64 in_slot = reinterpret_cast<u64>(pool) + static_cast<u64>(slot - first_slot) * expert_bytes;
  if (missing && slot != EMPTY) {
    slot_of[expert] = slot;
    owners[slot] = expert;
    copies[1 + miss] = {in_ram, in_slot};
  }
  if (thread < experts) addresses[thread] = !chosen[thread] ? 0 : slot == EMPTY ? in_ram : in_slot;
  if (thread > 0) return;
  copies[0].source = admitted;
  const u64 bytes = static_cast<u64>(misses) * expert_bytes;
  if (admits) {
    counters->reads = before.reads + (totals >> 16);
    counters->misses = before.misses + misses;
    counters->round_bytes = before.round_bytes + bytes;
  } else {
    counters->prefill_bytes = before.prefill_bytes + bytes;
  }
}

// Every block takes a part of every copy. Each thread keeps several loads in flight, to cover the latency of PCIe.
KERNEL(256) fetch_experts(const Copy* copies, int expert_bytes) {
  constexpr int IN_FLIGHT = 4;
  release_next();
  await_previous();
  const u32 vectors = expert_bytes / 16, pieces = ceil_div(vectors, 256 * IN_FLIGHT), count = copies[0].source;
  for (u32 piece = blockIdx.x; piece < count * pieces; piece += gridDim.x) {
    const Copy copy = copies[1 + piece / pieces];
    const u32 first = piece % pieces * 256 * IN_FLIGHT + threadIdx.x;
    uint4 loaded[IN_FLIGHT];
    UNROLL for (int i = 0; i < IN_FLIGHT; i++) {
      if (first + 256 * i < vectors) loaded[i] = reinterpret_cast<const uint4*>(copy.source)[first + 256 * i];
    }
    UNROLL for (int i = 0; i < IN_FLIGHT; i++) {
      if (first + 256 * i < vectors) reinterpret_cast<uint4*>(copy.target)[first + 256 * i] = loaded[i];
    }
  }
}
