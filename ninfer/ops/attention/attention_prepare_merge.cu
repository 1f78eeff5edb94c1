// The kernels around attention. Before it come QK norm, RoPE and the write to the KV cache, and after it the split-KV
// reduction and the output gate. A warp has one head of one token, and lane l has its elements from l * PER_LANE on.
// attention/cuda.py sets the constants.
#include "kv_cache.cuh"

constexpr int PER_LANE = HEAD_DIM / 32;
constexpr int LANES = ROTARY_PAIRS / PER_LANE;  // the lanes that hold the first elements of the rotary pairs

// RMSNorm of one head (QK norm).
DEV void normalise(float (&head)[PER_LANE], const float (&gains)[PER_LANE], float epsilon) {
  const float scale = rsqrtf(warp_sum(dot(head, head)) * (1.f / HEAD_DIM) + epsilon);
  UNROLL for (int i = 0; i < PER_LANE; i++) head[i] *= scale * gains[i];
}

// Interleaved M-RoPE: returns which of a token's three positions (time, height, width) rotates a frequency pair. It
// must match the reference implementation.
DEV int axis_of(int pair) { return pair / 3 < (pair % 3 == 1 ? ROW_PAIRS : COLUMN_PAIRS) ? pair % 3 : 0; }

// RoPE in the NeoX layout: element i < ROTARY_PAIRS rotates with element ROTARY_PAIRS + i, and the rest stay as they
// are. `shifts` are the token's M-RoPE offsets (its row of RotaryShifts), and are read only if SHIFTED.
DEV void turn(float (&head)[PER_LANE], const float (&speeds)[PER_LANE], int position, const int* shifts) {
  const int lane = lane_index();
  const bool first = lane < LANES;
  UNROLL for (int i = 0; i < PER_LANE; i++) {
    const float partner = __shfl_sync(ALL_LANES, head[i], first ? lane + LANES : lane - LANES);
    const int shift = SHIFTED ? shifts[axis_of(lane % LANES * PER_LANE + i)] : 0;
    float sine, cosine;
    sine_and_cosine((position + shift) * speeds[i], sine, cosine);  // the angle is rounded to float, as in training
    if (lane < 2 * LANES) head[i] = (head[i] * cosine + (first ? -partner : partner) * sine) * ROTARY_GAIN;
  }
}

// Applies QK norm and RoPE, writes the queries as [tokens][QUERY_HEADS][HEAD_DIM], and encodes the keys and values into
// the KV cache.
KERNEL(128) prepare_heads(Input input, const Span* spans, int width, int tokens, const float* query_gain,
                          const float* key_gain, float epsilon, const float* frequencies, const int* shifts,
                          const int* last_shifts, int max_context, bf16* queries, u8* pages, const int* page_table,
                          int table_pitch) {
  release_next();
  constexpr int HEADS = QUERY_HEADS + 2 * KV_HEADS;
  const int job = blockIdx.x * 4 + warp_index(), token = job / HEADS, element = lane_index() * PER_LANE;
  if (token >= tokens) return await_previous();
  const bool is_query = job % HEADS < QUERY_HEADS, is_value = job % HEADS >= QUERY_HEADS + KV_HEADS;
  const int head = is_query ? job % HEADS : (job % HEADS - QUERY_HEADS) % KV_HEADS;
  // The weights have evicted all of this from the caches since the last round, so it is loaded before the PDL wait,
  // while the matmul still runs.
  const Span span = spans[token / width];
  float values[PER_LANE], gains[PER_LANE] = {}, speeds[PER_LANE];
  if (key_gain) load(gains, (is_query ? query_gain : key_gain) + element);
  load(speeds, frequencies + lane_index() % LANES * PER_LANE);
  const int index = token % width, position = span.start + index;
  if (index >= span.count) return await_previous();
  u8* page = KvCache{pages, page_table, table_pitch}.page(span.slot, head, position);
  await_previous();
  const int first_column = is_query ? QUERY_COLUMN : is_value ? VALUE_COLUMN : KEY_COLUMN;
  input.read(values, token, first_column + head * HEAD_DIM + element);

  if (is_value) {
    Values::Rows::rotate(values);
  } else {
    if (key_gain) normalise(values, gains, epsilon);
    if constexpr (SHIFTED)
      shifts += 3 * (static_cast<u64>(span.slot) * max_context + min(position, last_shifts[span.slot]));
    turn(values, speeds, position, shifts);
    Keys::Rows::rotate(values);
  }
  if (is_query) return store(queries + (static_cast<u64>(token) * QUERY_HEADS + head) * HEAD_DIM + element, values);
  if (RING_PAGES && index + RING_PAGES * PAGE_TOKENS < span.count) return;  // a later token of this batch lands there
  const int row = position % PAGE_TOKENS;
  if (is_value) Values::Rows::encode(Values::codes(page, row), Values::scales(page, row), values);
  else Keys::Rows::encode(Keys::codes(page, row), Keys::scales(page, row), values);
}

// The split-KV reduction: merges the splits' partial softmaxes in a fixed order, applies the sigmoid output gate, and
// writes [tokens][QUERY_HEADS][HEAD_DIM]. HEAD_WARPS warps divide one head's splits among them, because a round has
// many splits and one warp would wait for memory several times. The splits start `split_keys` positions apart.
KERNEL(128, 4) merge_splits(const Partial* sums, const float* weights, int splits, int split_keys, Input input,
                            const Span* spans, int width, int tokens, bf16* out) {
  static_assert(HEAD_WARPS == 1 || HEAD_WARPS == 4, "a head has one warp, or the whole block");
  constexpr int IN_FLIGHT = HEAD_WARPS == 1 ? 2 : 8, LANE_SPLITS = MAX_SPLITS / 32;
  release_next();
  const u64 row = (blockIdx.x * 4 + warp_index()) / HEAD_WARPS;
  const int token = row / QUERY_HEADS, element = lane_index() * PER_LANE, helper = warp_index() % HEAD_WARPS;
  if (token >= tokens) return await_previous();
  const Span span = spans[token / width];
  const int live_splits = min(splits, ceil_div(span.start + span.count, split_keys));
  await_previous();
  float merged[PER_LANE] = {}, gates[PER_LANE];
  if constexpr (GATE_COLUMN >= 0) input.read(gates, token, GATE_COLUMN + row % QUERY_HEADS * HEAD_DIM + element);
  float mine[LANE_SPLITS][2];  // of splits lane, lane + 32, ...: the reference score, and the sum of the weights
  UNROLL for (int k = 0; k < LANE_SPLITS; k++) {
    mine[k][0] = -infinity();
    mine[k][1] = 0.f;
    if (32 * k + lane_index() < live_splits) load(mine[k], weights + 2 * (row * splits + 32 * k + lane_index()));
  }

  if (token % width < span.count) {
    float top = -infinity(), factor[LANE_SPLITS], total = 0.f;
    UNROLL for (int k = 0; k < LANE_SPLITS; k++) top = fmaxf(top, mine[k][0]);
    top = warp_max(top);
    UNROLL for (int k = 0; k < LANE_SPLITS; k++) {
      factor[k] = fast_exp2(mine[k][0] - top);
      total = fmaf(factor[k], mine[k][1], total);
    }
    total = warp_sum(total);
    UNROLL_BY(1) for (int first = helper * IN_FLIGHT; first < min(live_splits, 32); first += HEAD_WARPS * IN_FLIGHT) {
      UNROLL for (int k = 0; k < LANE_SPLITS; k++) {
        if (!__any_sync(ALL_LANES, factor[k] != 0.f)) continue;
        float factors[IN_FLIGHT], parts[IN_FLIGHT][PER_LANE] = {};
        UNROLL for (int j = 0; j < IN_FLIGHT; j++) {
          factors[j] = __shfl_sync(ALL_LANES, factor[k], first + j);
          // A split that saw no key may have written no sums.
          if (factors[j] != 0.f) load(parts[j], sums + (row * splits + 32 * k + first + j) * HEAD_DIM + element);
        }
        UNROLL for (int j = 0; j < IN_FLIGHT; j++) {
          UNROLL for (int i = 0; i < PER_LANE; i++) merged[i] = fmaf(factors[j], parts[j][i], merged[i]);
        }
      }
    }
    if constexpr (HEAD_WARPS > 1) {
      __shared__ Packed<float, PER_LANE> of_warp[HEAD_WARPS][32];
      store(of_warp[helper][lane_index()].items, merged);
      __syncthreads();
      if (helper > 0) return;
      UNROLL for (int other = 1; other < HEAD_WARPS; other++) {
        UNROLL for (int i = 0; i < PER_LANE; i++) merged[i] += of_warp[other][lane_index()].items[i];
      }
    }
    const float inverse = 1.f / total;
    UNROLL for (int i = 0; i < PER_LANE; i++) merged[i] *= inverse;
    Values::Rows::rotate(merged);
    if constexpr (GATE_COLUMN >= 0) {
      UNROLL for (int i = 0; i < PER_LANE; i++) merged[i] *= sigmoid(gates[i]);
    }
  }
  store(out + row * HEAD_DIM + element, merged);
}
