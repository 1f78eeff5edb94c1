// A whole Gated DeltaNet core for the WIDTH tokens of a round: one block for each value head and sequence.
#include "gdn_state.cuh"

constexpr int MOST_PENDING = RECORD_RING / 2;
constexpr int BLOCKS_TO_FIT = 2;  // so that one fits beside the matmul before it

struct Token {
  alignas(16) float parts[3][HEAD];  // query, key and value; the output later takes the value's place
  float decay, beta, key_dot_query;
};

KERNEL(THREADS, BLOCKS_TO_FIT) delta_round(Input input, const Span* spans, const float* taps, const float* rates,
                               const float* biases, const float* gain, float epsilon, float* ring, Record* records,
                               float* states, bf16* out) {
  __shared__ union {
    Record pending[MOST_PENDING];
    Token tokens[WIDTH];
  } shared;
  alignas(16) __shared__ float gains[HEAD];
  release_next();
  const Span span = spans[blockIdx.y];
  const int head = blockIdx.x, first_token = blockIdx.y * WIDTH, lane = lane_index(), warp = warp_index();
  if (span.count == 0) return await_previous();
  auto record_at = [&](int position) {
    return records + (span.slot * RECORD_RING + position % RECORD_RING) * VALUE_HEADS + head;
  };
  auto state_of = [&](int slot, int head) { return states + static_cast<u64>(slot * VALUE_HEADS + head) * HEAD * HEAD; };

  // Up to the wait, only earlier rounds' results are used, so all this overlaps the matmul that makes the input.
  float* const state = state_of(span.slot, head);
  StatePart mine = {};
  if (span.start > 0) mine.each_run([&](float (&run)[4], int at) { load(run, state + at); });
  constexpr int RECORD_CHUNKS = sizeof(Record) / 16;
  for (int item = threadIdx.x; item < span.pending * RECORD_CHUNKS; item += THREADS) {
    const Record* from = record_at(span.start - span.pending + item / RECORD_CHUNKS);
    reinterpret_cast<uint4*>(shared.pending)[item] = reinterpret_cast<const uint4*>(from)[item % RECORD_CHUNKS];
  }
  const int part = threadIdx.x / HEAD;  // the first 3 HEAD threads convolve one channel each
  const int channel = first_channel(min(part, 2), head) + threadIdx.x % HEAD;
  float weights[TAPS], window[TAPS - 1 + WIDTH];
  load(weights, taps + channel * TAPS);
  UNROLL for (int i = 0; i < TAPS - 1; i++) {
    const int position = span.start - (TAPS - 1) + i;
    window[i] = position < 0 ? 0.f : ring[ring_offset(span.slot, position) + channel];
  }
  const float rate = rates[head], bias = biases[head];
  if (part == 3) gains[threadIdx.x % HEAD] = gain[threadIdx.x % HEAD];
  // Where the blocks do not all fit at once, each starts to fetch the state of the one that will take its place.
  if (const int later = blockIdx.y * VALUE_HEADS + head + BLOCKS_TO_FIT * MULTIPROCESSORS; later < gridDim.y * VALUE_HEADS)
    prefetch(state_of(spans[later / VALUE_HEADS].slot, later % VALUE_HEADS) + HEAD * HEAD / THREADS * threadIdx.x);
  __syncthreads();
  for (int index = 0; index < span.pending; index++) {
    const Record& record = shared.pending[index];
    const float delta[2] = {record.delta[StatePart::first_row()], record.delta[StatePart::first_row() + 1]};
    mine.update(record.key, delta, record.decay);
  }
  if (span.pending > 0 || span.start == 0) mine.each_run([&](float (&run)[4], int at) { store(state + at, run); });
  __syncthreads();
  await_previous();

  if (part < 3) {
    UNROLL for (int t = 0; t < WIDTH; t++) window[TAPS - 1 + t] = input.at(first_token + t, channel);
    UNROLL for (int t = 0; t < WIDTH; t++) {
      float sum = 0.f;
      UNROLL for (int tap = 0; tap < TAPS; tap++) sum = fmaf(window[t + tap], weights[tap], sum);
      shared.tokens[t].parts[part][threadIdx.x % HEAD] = silu(sum);
      if (t < span.count && (part == 2 || head % GROUP == 0))
        ring[ring_offset(span.slot, span.start + t) + channel] = window[TAPS - 1 + t];
    }
  } else if (const int t = threadIdx.x % HEAD; t < WIDTH) {
    shared.tokens[t].decay = expf(log_decay(input.at(first_token + t, A_COLUMN + head), rate, bias));
    shared.tokens[t].beta = sigmoid(input.at(first_token + t, B_COLUMN + head));
  }
  __syncthreads();

  float z[4];
  if (warp < span.count) {  // warp t looks after token t
    input.read(z, first_token + warp, Z_COLUMN + head * HEAD + 4 * lane);
    Token& token = shared.tokens[warp];
    Record* record = record_at(span.start + warp);
    float query[4], key[4];
    load(query, token.parts[0] + 4 * lane);
    load(key, token.parts[1] + 4 * lane);
    make_unit(query, QUERY_SCALE);
    make_unit(key, 1.f);
    store(token.parts[0] + 4 * lane, query);
    store(token.parts[1] + 4 * lane, key);
    store(record->key + 4 * lane, key);
    const float key_dot_query = warp_sum(dot(key, query));
    if (lane == 0) token.key_dot_query = key_dot_query, record->decay = token.decay;
  }
  __syncthreads();

  // The output is decay S q + (k . q) u, which needs only the state before the token, as u does.
  UNROLL_BY(1) for (int t = 0; t < span.count; t++) {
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
    if (lane % 8 == 0) store(value, output), store(record_at(span.start + t)->delta + StatePart::first_row(), delta);
    if (t + 1 < span.count) mine.update(token.parts[1], delta, token.decay);
  }
  __syncthreads();

  if (warp < span.count) {
    float output[4], my_gains[4];
    load(my_gains, gains + 4 * lane);
    load(output, shared.tokens[warp].parts[2] + 4 * lane);
    norm_and_gate(output, my_gains, epsilon, z);
    store(out + ((first_token + warp) * VALUE_HEADS + head) * HEAD + 4 * lane, output);
  }
}
