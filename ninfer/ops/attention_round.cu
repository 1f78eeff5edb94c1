// Flash attention for a few tokens, where reading the cache is the limit. A block has up to STRIPS strips of 16 rows.
//
// Tiles pass through a ring of STAGES stages in shared memory as they are stored. The warps share out a tile rather
// than the rows, so each element is decoded once, into the registers of the warp that multiplies by it. First each warp
// scores 8 keys. Then each weighs one part of the keys, with a softmax of its own, for one run of 64 dimensions.
//
// A product may take its terms in any order, so a lane always decodes one whole chunk of a row.
#include "attention.cuh"

constexpr int RUNS = HEAD_DIM / 64, PARTS = WARPS / RUNS < KEYS / 16 ? WARPS / RUNS : KEYS / 16;
constexpr int STEPS = KEYS / 16 / PARTS;  // of 16 keys, in a part

// Half of a stage. Rows are padded so that those which a warp reads together lie in different banks.
template <typename Half, int PADDING, int OFFSET>
struct Staged {
  using Rows = typename Half::Rows;
  static constexpr int PITCH = Rows::CODE_BYTES + PADDING, SCALES = OFFSET + KEYS * PITCH;
  static constexpr int END = SCALES + KEYS * Rows::SCALE_BYTES;

  static DEV void fetch(u8* stage, u8* page, int first_row) {
    constexpr int PIECES = Rows::CODE_BYTES / 16, SCALE_PIECES = KEYS * Rows::SCALE_BYTES / 16;
    constexpr int PASS_KEYS = THREADS / PIECES;
    const int key = threadIdx.x / PIECES;
    u8* const to = stage + OFFSET + key * PITCH + threadIdx.x % PIECES * 16;
    const u8* const from = Half::codes(page, first_row) + 16 * threadIdx.x;
    UNROLL for (int done = 0; done < KEYS; done += PASS_KEYS) {
      const bool all_have_one = THREADS % PIECES == 0 && done + PASS_KEYS <= KEYS;
      copy_async(to + done * PITCH, from + done * Rows::CODE_BYTES, all_have_one || key < min(PASS_KEYS, KEYS - done));
    }
    UNROLL for (int done = 0; done < SCALE_PIECES; done += THREADS) {
      const int piece = done + threadIdx.x;
      copy_async(stage + SCALES + 16 * piece, Half::scales(page, first_row) + 16 * piece, piece < SCALE_PIECES);
    }
  }

  static DEV Packed<u32, 4> chunk(const u8* stage, int key, int chunk) {
    const u8* codes = stage + OFFSET + key * PITCH;
    if constexpr (Rows::PLAIN) {
      return reinterpret_cast<const Packed<u32, 4>*>(codes)[chunk];
    } else {
      const uint4 pairs = Rows::decode(codes, stage + SCALES + key * Rows::SCALE_BYTES, chunk);
      return {{pairs.x, pairs.y, pairs.z, pairs.w}};
    }
  }
};

using StagedKeys = Staged<Keys, ceil_div(2 * Keys::Rows::CODE_BYTES, HEAD_DIM) * 16, 0>;
using StagedValues = Staged<Values, 32, StagedKeys::END>;
constexpr int QUERY_PITCH = 2 * HEAD_DIM + 64, SCORE_PITCH = KEYS + 16;  // in bytes, and in floats
static_assert(StagedValues::END <= STAGE_BYTES, "see round_shape in attention_shapes.py");

// In a step, the lanes of column pair c weigh keys c, c + 4, c + 8 and c + 12. Their scores lie side by side.
DEV int place_of_score(int key) { return key / 16 * 16 + key % 4 * 4 + key % 16 / 4; }

DEV void score_keys(float* scores, const u8* queries, const u8* stage, int strips) {
  const int g = lane_index() / 4, c = lane_index() % 4;
  Packed<u32, 4> keys[CHUNKS / 4];
  UNROLL for (int k = 0; k < CHUNKS / 4; k++) keys[k] = StagedKeys::chunk(stage, 8 * warp_index() + g, 4 * k + c);
  UNROLL_BY(1) for (int row = g; row < 16 * strips; row += 16) {
    float sums[2][4] = {};
    UNROLL for (int k = 0; k < CHUNKS / 4; k++) {
      const auto upper = reinterpret_cast<const Packed<u32, 4>*>(queries + row * QUERY_PITCH)[4 * k + c];
      const auto under = reinterpret_cast<const Packed<u32, 4>*>(queries + (row + 8) * QUERY_PITCH)[4 * k + c];
      UNROLL for (int i = 0; i < 4; i += 2) {
        const u32 a[4] = {upper.items[i], under.items[i], upper.items[i + 1], under.items[i + 1]};
        mma(sums[i / 2], a, keys[k].items[i], keys[k].items[i + 1]);
      }
    }
    UNROLL for (int i = 0; i < 4; i++)
      scores[(row + i / 2 * 8) * SCORE_PITCH + place_of_score(8 * warp_index() + 2 * c + i % 2)] = sums[0][i] + sums[1][i];
  }
}

// Column g of product n is dimension 8 g + n of the run. Keys outside `wanted` become zeros: they may hold anything,
// and even a weight of 0 would not cancel a NaN.
DEV void decode_values(u32 (&values)[STEPS][8][2], const u8* stage, int first_key, int run, Range wanted) {
  UNROLL for (int step = 0; step < STEPS; step++)
    UNROLL for (int half = 0; half < 2; half++) {
      const int key = first_key + 16 * step + 8 * half + lane_index() % 4, chunk = 8 * run + lane_index() / 4;
      const auto first = StagedValues::chunk(stage, key, chunk), second = StagedValues::chunk(stage, key + 4, chunk);
      UNROLL for (int n = 0; n < 8; n++)
        values[step][n][half] = __byte_perm(first.items[n / 2], second.items[n / 2], n % 2 ? 0x7632 : 0x5410);
    }
  if (wanted.first > 0 || wanted.end < KEYS)
    UNROLL for (int i = 0; i < 2 * STEPS; i++) {
      const int key = first_key + 8 * i + lane_index() % 4;
      const u32 kept = (wanted.holds(key) ? 0xffffu : 0) | (wanted.holds(key + 4) ? 0xffff0000u : 0);
      UNROLL for (int n = 0; n < 8; n++) values[i / 2][n][i % 2] &= kept;
    }
}

// What the warps have found for one strip, on its way to being joined. It takes the place of all else.
struct Partials {
  alignas(16) float sums[PARTS][16][HEAD_DIM + 4];
  float largest[PARTS][16], weight[PARTS][16];
};
static_assert(sizeof(Partials) <= 35 << 10, "_JOIN_BYTES in attention_shapes.py");

DEV void write_strip(const Softmax<1>& softmax, const Assignment& work, int first_row, float* sums, float* weights) {
  Partials& partials = *reinterpret_cast<Partials*>(shared_memory());
  const int part = warp_index() / RUNS, run = warp_index() % RUNS;
  __syncthreads();
  if (part < PARTS)
    UNROLL for (int h = 0; h < 2; h++) {
      const int row = lane_index() / 4 + 8 * h;
      const float weight = warp_sum<4>(softmax.weight[h]);
      if (run == 0 && lane_index() % 4 == 0) partials.largest[part][row] = softmax.largest[h], partials.weight[part][row] = weight;
      float mine[16];
      UNROLL for (int i = 0; i < 16; i++) mine[i] = softmax.sums[0][i % 8][2 * h + i / 8];
      store(&partials.sums[part][row][64 * run + 16 * (lane_index() % 4)], mine);
    }
  __syncthreads();
  for (int item = 4 * threadIdx.x; item < min(16, work.end_row - first_row) * HEAD_DIM; item += 4 * THREADS) {
    const int row = item / HEAD_DIM, element = item % HEAD_DIM;
    float summary[2] = {-infinity(), 0.f}, joined[4] = {};
    UNROLL for (int p = 0; p < PARTS; p++) summary[0] = fmaxf(summary[0], partials.largest[p][row]);
    UNROLL for (int p = 0; p < PARTS; p++) {
      const float factor = summary[0] == -infinity() ? 0.f : fast_exp2(partials.largest[p][row] - summary[0]);
      float values[4];
      load(values, &partials.sums[p][row][element]);
      summary[1] = fmaf(factor, partials.weight[p][row], summary[1]);
      UNROLL for (int i = 0; i < 4; i++) joined[i] = fmaf(factor, values[i], joined[i]);
    }
    const u64 index = work.result_index(first_row + row);
    if (element == 0) store(weights + 2 * index, summary);
    store(sums + index * HEAD_DIM + element, joined);
  }
}

KERNEL(THREADS, 1) attend(const bf16* queries, const Span* spans, int width, int splits, float* sums, float* weights,
                          u8* pages, const int* page_table, int table_pitch) {
  release_next();
  const KvCache cache{pages, page_table, table_pitch};
  const Assignment work(spans, width, splits, 16 * STRIPS);
  if (work.is_idle()) return await_previous(), work.report_idle(weights);
  const int strips = ceil_div(work.end_row - work.first_row, 16), part = warp_index() / RUNS;
  u8* const staged_queries = shared_memory() + STAGES * STAGE_BYTES;
  float* const scores = reinterpret_cast<float*>(staged_queries + 16 * strips * QUERY_PITCH);

  auto page_at = [&](int position) { return cache.page(work.span.slot, work.head, min(position, work.wanted.end - 1)); };
  auto fetch = [&](int position, u8* page, int stage) {
    if (position < work.wanted.end) {
      StagedKeys::fetch(shared_memory() + stage * STAGE_BYTES, page, position % PAGE_TOKENS);
      StagedValues::fetch(shared_memory() + stage * STAGE_BYTES, page, position % PAGE_TOKENS);
    }
    commit_copies();
  };
  u8* first_pages[STAGES];
  UNROLL for (int stage = 0; stage < STAGES; stage++) first_pages[stage] = page_at(work.first_position + stage * work.stride);
  // The round's own keys are not there yet, but the first page can be on its way.
  for (int line = 128 * threadIdx.x; line < Values::END; line += 128 * THREADS) prefetch(first_pages[0] + line);
  await_previous();
  for (int item = threadIdx.x; item < 16 * strips * CHUNKS; item += THREADS) {
    const int row = item / CHUNKS, chunk = item % CHUNKS;
    copy_async(staged_queries + row * QUERY_PITCH + 16 * chunk, queries + work.head_index(work.first_row + row) * HEAD_DIM + 8 * chunk);
  }
  UNROLL for (int stage = 0; stage < STAGES - 1; stage++) fetch(work.first_position + stage * work.stride, first_pages[stage], stage);

  Softmax<1> softmax[STRIPS];
  u8* next_page = first_pages[STAGES - 1];  // looked up a tile ahead, so that no copy waits for the page table
  UNROLL_BY(1) for (int position = work.first_position, current = 0, spare = STAGES - 1; position < work.wanted.end; position += work.stride) {
    await_copies<STAGES - 2>();
    __syncthreads();  // `current` has arrived for all threads, and none still reads `spare` or the scores
    fetch(position + (STAGES - 1) * work.stride, next_page, spare);
    next_page = page_at(position + STAGES * work.stride);
    const u8* stage = shared_memory() + current * STAGE_BYTES;
    spare = current;
    current = current + 1 == STAGES ? 0 : current + 1;

    score_keys(scores, staged_queries, stage, strips);
    const int first_key = part * 16 * STEPS;
    u32 values[STEPS][8][2];
    if (part < PARTS) decode_values(values, stage, first_key, warp_index() % RUNS, {work.wanted.first - position, work.wanted.end - position});
    __syncthreads();
    if (part >= PARTS) continue;

    const bool masked = work.needs_mask(work.first_row, work.end_row - 1, position);
    UNROLL for (int strip = 0; strip < STRIPS; strip++) {
      if (strip >= strips) break;
      float mine[2 * STEPS][4];
      UNROLL for (int h = 0; h < 2; h++) {
        const int row = 16 * strip + 8 * h + lane_index() / 4;
        UNROLL for (int step = 0; step < STEPS; step++) {
          float four[4];
          load(four, scores + row * SCORE_PITCH + first_key + 16 * step + 4 * (lane_index() % 4));
          UNROLL for (int i = 0; i < 4; i++) mine[2 * step + i / 2][2 * h + i % 2] = four[i];
        }
        if (!masked) continue;
        const Range seen = work.seen_by(min(work.first_row + row, work.end_row - 1));
        UNROLL for (int i = 0; i < 4 * STEPS; i++)
          if (!seen.holds(position + first_key + 4 * i + lane_index() % 4)) mine[i / 2][2 * h + i % 2] = -infinity();
      }
      u32 tile_weights[STEPS][4];
      softmax[strip].weigh(mine, tile_weights);
      UNROLL for (int step = 0; step < STEPS; step++)
        UNROLL for (int n = 0; n < 8; n++) mma(softmax[strip].sums[0][n], tile_weights[step], values[step][n][0], values[step][n][1]);
    }
  }

  UNROLL for (int strip = 0; strip < STRIPS; strip++)
    if (strip < strips) write_strip(softmax[strip], work, work.first_row + 16 * strip, sums, weights);
}
