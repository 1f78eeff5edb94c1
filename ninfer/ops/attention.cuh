// What the two attention kernels share: how the work is divided, and the running softmax.
//
// The query heads that share a KV head are packed as rows: row = token * GROUP + head of the group. Keys come in tiles
// of KEYS positions, and tile t belongs to split t % splits; merge_splits joins the splits. A tile that a row cannot
// see changes no bit of its result, so that result does not depend on the other rows.
//
// Both kernels have the grid (KV_HEADS * splits, blocks of rows, sequences). For each token, query head and split they
// write HEAD_DIM `sums` and two `weights`: the largest score, as a power of two, and the sum of the weights relative to it.
//
// Constants: see Attention._launch_attend in attention.py.
#include "kv_cache.cuh"

constexpr int THREADS = 32 * WARPS, KEYS = 8 * WARPS, GROUP = QUERY_HEADS / KV_HEADS;
constexpr int CHUNKS = HEAD_DIM / 8;  // of 8 elements, in a row
static_assert(PAGE_TOKENS % KEYS == 0, "a tile lies in one page");

struct Range {
  int first, end;
  DEV bool holds(int position) const { return position >= first && position < end; }
};

// The keys that a span's token attends to.
DEV Range seen_from(const Span& span, int token) {
  const int position = span.start + token;
  return {WINDOW ? max(0, position - WINDOW + 1) : 0, CAUSAL ? position + 1 : span.start + span.count};
}

// One block's part of the work.
struct Assignment {
  Span span;
  int first_token, head, split, splits;
  int first_row, end_row;
  Range wanted;                // the keys that any of its rows sees
  int first_position, stride;  // of its tiles

  // It takes only keys `within` a range of whole tiles.
  DEV Assignment(const Span* spans, int width, int splits, int block_rows, Range within = {0, 0x7fffffff})
      : span(spans[blockIdx.z]), first_token(blockIdx.z * width), head(blockIdx.x % KV_HEADS),
        split(blockIdx.x / KV_HEADS), splits(splits), stride(splits * KEYS) {
    first_row = (gridDim.y - 1 - blockIdx.y) * block_rows;  // the blocks with most keys start first
    end_row = min(first_row + block_rows, span.count * GROUP);
    wanted = {max(within.first, seen_by(first_row).first), min(within.end, seen_by(end_row - 1).end)};
    first_position = wanted.first / stride * stride + split * KEYS;
    if (first_position + KEYS <= wanted.first) first_position += stride;
  }

  DEV Range seen_by(int row) const { return seen_from(span, row / GROUP); }

  // Whether some of these rows miss some key of a tile.
  DEV bool needs_mask(int first, int last, int position) const {
    return position < seen_by(last).first || position + KEYS > seen_by(first).end;
  }

  // Among [tokens][QUERY_HEADS]. Rows past the end repeat the last.
  DEV u64 head_index(int row) const {
    row = min(row, end_row - 1);
    return static_cast<u64>(first_token + row / GROUP) * QUERY_HEADS + head * GROUP + row % GROUP;
  }

  DEV u64 result_index(int row) const { return head_index(row) * splits + split; }

  DEV bool is_idle() const { return first_row >= end_row || first_position >= wanted.end; }

  DEV void report_idle(float* weights) const {
    const float nothing[2] = {-infinity(), 0.f};
    for (int row = first_row + threadIdx.x; row < end_row; row += THREADS) store(weights + 2 * result_index(row), nothing);
  }
};

// A warp's running softmax over 16 rows, and RUNS times 64 dimensions. A lane's half 0 is row g, and half 1 row g + 8.
template <int RUNS>
struct Softmax {
  float sums[RUNS][8][4] = {};                    // of values times weights
  float largest[2] = {-infinity(), -infinity()};  // scaled score so far, which the weights are relative to
  float weight[2] = {};                           // this lane's share of their sum

  // Turns scores, which are minus infinity where masked, into weights laid out as the next product takes them.
  template <int STEPS>
  DEV void weigh(const float (&scores)[2 * STEPS][4], u32 (&weights)[STEPS][4]) {
    float tops[2], bases[2];
    UNROLL for (int h = 0; h < 2; h++) {
      float top = -infinity();
      UNROLL for (int n = 0; n < 2 * STEPS; n++) top = fmaxf(top, fmaxf(scores[n][2 * h], scores[n][2 * h + 1]));
      tops[h] = fmaxf(largest[h], warp_max<4>(top) * SCORE_SCALE);
      bases[h] = tops[h] == -infinity() ? 0.f : tops[h];
    }
    if (__any_sync(ALL_LANES, tops[0] > largest[0] || tops[1] > largest[1]))
      UNROLL for (int h = 0; h < 2; h++) {
        const float shrink = fast_exp2(largest[h] - bases[h]);  // exactly 1 for a row whose largest stays
        largest[h] = tops[h];
        weight[h] *= shrink;
        UNROLL for (int n = 0; n < 8 * RUNS; n++) sums[n / 8][n % 8][2 * h] *= shrink, sums[n / 8][n % 8][2 * h + 1] *= shrink;
      }
    UNROLL for (int h = 0; h < 2; h++)
      UNROLL for (int n = 0; n < 2 * STEPS; n++) {
        const float first = fast_exp2(fmaf(scores[n][2 * h], SCORE_SCALE, -bases[h]));
        const float second = fast_exp2(fmaf(scores[n][2 * h + 1], SCORE_SCALE, -bases[h]));
        weight[h] += first + second;
        weights[n / 2][n % 2 * 2 + h] = pack_pair(first, second);
      }
  }
};
