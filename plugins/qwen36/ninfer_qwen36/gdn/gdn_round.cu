// Gated DeltaNet for the WIDTH tokens of a round, fused into one kernel: the causal conv1d, the recurrent delta rule
// and the gated RMSNorm. Each block has one value head of one sequence. Drafts may be rejected, so the round's tokens
// only leave records, and the next round folds the accepted ones into the stored state.
#include "gdn_state.cuh"

// Tokens and pending records pass through shared memory in tiles, with a warp for each token.
constexpr int TILE = WIDTH < 16 ? WIDTH : 16, PENDING_TILE = RECORD_RING / 2 < 16 ? RECORD_RING / 2 : 16;

struct Token {
  alignas(16) float parts[4][HEAD];  // query, key, value and gate; the output later takes the value's place
  float decay, beta, key_dot_query;
};

// Blocks that are ALONE have a multiprocessor each, and start only when their input is there. Other blocks may start
// early (PDL) beside the matmul that makes their input, or take turns, and so keep to half of the registers.
constexpr int BLOCKS_TO_FIT = ALONE ? 1 : 2;

KERNEL(THREADS, BLOCKS_TO_FIT) delta_round(Input input, const Span* spans, const float* taps, const float* rates,
                                           const float* biases, const float* gain, float epsilon, float* ring,
                                           Record* records, float* states, bf16* out) {
  __shared__ union {
    Record pending[PENDING_TILE];
    Token tokens[TILE];
  } shared;
  release_next();
  const Span span = spans[blockIdx.y];
  const int head = blockIdx.x, first_token = blockIdx.y * WIDTH, lane = lane_index(), warp = warp_index();
  const int part = threadIdx.x / HEAD, element = threadIdx.x % HEAD;  // a thread makes this element of every token
  const int channel = first_channel(min(part, 2), head) + element;
  auto record_at = [&](int position) {
    return records + (span.slot * RECORD_RING + position % RECORD_RING) * VALUE_HEADS + head;
  };
  auto state_of = [&](int slot, int head) {
    return states + static_cast<u64>(slot * VALUE_HEADS + head) * HEAD * HEAD;
  };

  // All loads are issued before anything is used, so that their latency is paid once. Up to `read_input`, only earlier
  // rounds' results are needed, so this runs before the PDL wait.
  float weights[TAPS], window[TAPS - 1 + TILE], a, b;
  if (part < 3) load(weights, taps + channel * TAPS);
  const float my_gain = gain[element], rate = rates[head], bias = biases[head];
  auto read_input = [&](int done) {
    const int column = part < 3 ? channel : Z_COLUMN + head * HEAD + element;
    auto row = [&](int t) { return first_token + (WIDTH % TILE ? min(done + t, WIDTH - 1) : done + t); };
    UNROLL for (int t = 0; t < TILE; t++) window[TAPS - 1 + t] = input.at(row(t), column);
    if (part == 3) {
      a = input.at(row(element % TILE), A_COLUMN + head);
      b = input.at(row(element % TILE), B_COLUMN + head);
    }
  };
  if (span.count == 0) return await_previous();
  UNROLL for (int i = 0; i < TAPS - 1; i++) {
    const int position = span.start - (TAPS - 1) + i;
    window[i] = position < 0 ? 0.f : ring[ring_offset(span.slot, position) + channel];
  }
  constexpr int RECORD_CHUNKS = sizeof(Record) / 16;
  auto fetch_pending = [&](int done) {
    UNROLL_BY(1)
    for (int item = threadIdx.x; item < min(span.pending - done, PENDING_TILE) * RECORD_CHUNKS; item += THREADS) {
      const Record* from = record_at(span.start - span.pending + done + item / RECORD_CHUNKS);
      copy_async(reinterpret_cast<uint4*>(shared.pending) + item,
                 reinterpret_cast<const uint4*>(from) + item % RECORD_CHUNKS);
    }
    commit_copies();
  };
  fetch_pending(0);
  float* const state = state_of(span.slot, head);
  StatePart mine = {};
  if (span.start > 0) mine.each_run([&](float (&run)[4], int at) { load(run, state + at); });
  if (ALONE) {
    await_previous();
    read_input(0);
  }
  await_copies<0>();
  __syncthreads();
  for (int index = 0; index < span.pending; index++) {
    if (RECORD_RING / 2 > PENDING_TILE && index && index % PENDING_TILE == 0) {
      __syncthreads();
      fetch_pending(index);
      await_copies<0>();
      __syncthreads();
    }
    const Record& record = shared.pending[index % PENDING_TILE];
    const float delta[2] = {record.delta[StatePart::first_row()], record.delta[StatePart::first_row() + 1]};
    mine.update(record.key, delta, record.decay);
  }
  if (span.pending > 0 || span.start == 0) mine.each_run([&](float (&run)[4], int at) { store(state + at, run); });
  __syncthreads();
  if (!ALONE) {
    await_previous();
    read_input(0);
  }

  UNROLL_BY(1) for (int done = 0; done < WIDTH; done += TILE) {
    const int start = span.start + done, count = min(span.count - done, TILE);
    if (part < 3) {
      UNROLL for (int t = 0; t < TILE; t++) {
        float sum = 0.f;
        UNROLL for (int tap = 0; tap < TAPS; tap++) sum = fmaf(window[t + tap], weights[tap], sum);
        shared.tokens[t].parts[part][element] = silu(sum);
        if (t < count && (part == 2 || head % GROUP == 0))
          ring[ring_offset(span.slot, start + t) + channel] = window[TAPS - 1 + t];
      }
    } else {
      UNROLL for (int t = 0; t < TILE; t++) shared.tokens[t].parts[3][element] = my_gain * silu(window[TAPS - 1 + t]);
      if (element < TILE) {
        shared.tokens[element].decay = expf(log_decay(a, rate, bias));
        shared.tokens[element].beta = sigmoid(b);
      }
    }
    __syncthreads();

    if (warp < count) {  // warp t looks after token t
      Token& token = shared.tokens[warp];
      Record* record = record_at(start + warp);
      float query[4], key[4];
      load(query, token.parts[0] + 4 * lane);
      load(key, token.parts[1] + 4 * lane);
      make_unit(query, QUERY_SCALE);
      make_unit(key, 1.f);
      store(token.parts[0] + 4 * lane, query);
      store(token.parts[1] + 4 * lane, key);
      store(record->key + 4 * lane, key);
      const float key_dot_query = warp_sum(dot(key, query));
      if (lane == 0) {
        token.key_dot_query = key_dot_query;
        record->decay = token.decay;
      }
    }
    __syncthreads();

    // The output is decay S q + (k . q) u, which needs only the state before the token, as u does.
    UNROLL_BY(1) for (int t = 0; t < count; t++) {
      Token& token = shared.tokens[t];
      float *value = token.parts[2] + StatePart::first_row(), delta[2], recalled[2], output[2];
      load(delta, value);
      mine.multiply(recalled, token.parts[1]);
      mine.multiply(output, token.parts[0]);
      UNROLL for (int row = 0; row < 2; row++) {
        delta[row] = token.beta * (delta[row] - token.decay * recalled[row]);
        output[row] = fmaf(token.key_dot_query, delta[row], token.decay * output[row]);
      }
      __syncwarp();
      if (lane % 8 == 0) {
        store(value, output);
        store(record_at(start + t)->delta + StatePart::first_row(), delta);
      }
      if (done + t + 1 < span.count) mine.update(token.parts[1], delta, token.decay);
    }
    __syncthreads();

    if (warp < count) {
      float output[4], gates[4];
      load(gates, shared.tokens[warp].parts[3] + 4 * lane);
      load(output, shared.tokens[warp].parts[2] + 4 * lane);
      norm_and_gate(output, epsilon, gates);
      store(out + ((first_token + done + warp) * VALUE_HEADS + head) * HEAD + 4 * lane, output);
    }
    if (WIDTH == TILE || done + TILE >= span.count) return;
    UNROLL for (int i = 0; i < TAPS - 1; i++) window[i] = window[TILE + i];
    read_input(done + TILE);
    __syncthreads();
  }
}
