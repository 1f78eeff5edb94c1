// What the two attention kernels share: how the work is divided (split-KV, as in FlashDecoding).
//
// The query heads that share a KV head are packed as rows: row = token * GROUP + head of the group. Keys come in tiles
// of KEYS positions, which are dealt to the splits in turn, SPLIT_TILES at a time; merge_splits joins the splits. A
// tile that a row cannot see changes no bit of its result, so that result does not depend on the other rows.
//
// Both kernels have the grid (KV_HEADS * splits, blocks of rows, sequences). For each token, query head and split they
// write HEAD_DIM `sums` and two `weights`: a reference score, as a power of two, and the sum of the weights relative to
// it.
//
// Constants: see Attention._launch_attend in attention.py.
#include "kv_cache.cuh"

constexpr int THREADS = 32 * WARPS, GROUP = QUERY_HEADS / KV_HEADS;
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
  int first_position, stride;  // of its first tile; and from each SPLIT_TILES of its tiles to the next

  // It takes only keys `within` a range of whole tiles.
  DEV Assignment(const Span* spans, int width, int splits, int block_rows, Range within = {0, 0x7fffffff})
      : span(spans[blockIdx.z]), first_token(blockIdx.z * width), head(blockIdx.x % KV_HEADS),
        split(blockIdx.x / KV_HEADS), splits(splits), stride(splits * SPLIT_TILES * KEYS) {
    first_row = (gridDim.y - 1 - blockIdx.y) * block_rows;  // the blocks with most keys start first
    end_row = min(first_row + block_rows, span.count * GROUP);
    wanted = {max(within.first, seen_by(first_row).first), min(within.end, seen_by(end_row - 1).end)};
    first_position = wanted.first / stride * stride + split * SPLIT_TILES * KEYS;
    while (first_position + KEYS <= wanted.first) first_position = tile_after(first_position);
  }

  DEV int tile_after(int position) const {
    const int next = position + KEYS;
    return next % (SPLIT_TILES * KEYS) ? next : next - SPLIT_TILES * KEYS + stride;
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
    for (int row = first_row + threadIdx.x; row < end_row; row += THREADS)
      store(weights + 2 * result_index(row), nothing);
  }
};
