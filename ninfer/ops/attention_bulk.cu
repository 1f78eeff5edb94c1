// Flash attention for a long chunk of a prompt, where arithmetic is the limit. Each warp has 16 rows.
//
// Shared memory has two stages, each a tile of keys and one of values, and then two tiles of queries. The next stage
// is fetched and decoded while this one is multiplied.
#include "attention.cuh"

// A tile is KEYS rows of bfloat16, one run of 64 dimensions after another. With 64 rows that is ptx.cuh's Swizzled.
constexpr int RUNS = HEAD_DIM / 64, RUN_BYTES = 128 * KEYS, TILE_BYTES = RUNS * RUN_BYTES, STAGE_BYTES = 2 * TILE_BYTES;
static_assert(!BY_WARPGROUPS || KEYS == 64);

DEV int place_of(int row, int chunk) { return chunk / 8 * RUN_BYTES + 128 * row + 16 * (chunk % 8 ^ row % 8); }

// A warp copies 8 rows in PASSES passes, with neighbouring lanes on neighbouring chunks, so that it reads whole lines.
constexpr int PASS_ROWS = 32 / CHUNKS, PASSES = 8 / PASS_ROWS;
DEV int my_row_in(int pass) { return pass * PASS_ROWS + lane_index() / CHUNKS; }
DEV int my_chunk() { return lane_index() % CHUNKS; }

// Rows outside `wanted` become zeros: they may hold anything, and even a weight of 0 would not cancel a NaN.
template <typename Half>
DEV void fetch_tile(u8* to, u8* page, int first_position, Range wanted) {
  const int first_row = 8 * warp_index(), in_page = first_position % PAGE_TOKENS + first_row;
  const u8 *codes = Half::codes(page, in_page), *scales = Half::scales(page, in_page);
  auto target = [&](int pass) { return to + 128 * first_row + place_of(my_row_in(pass), my_chunk()); };
  auto valid = [&](int pass) { return wanted.holds(first_position + first_row + my_row_in(pass)); };
  using Rows = typename Half::Rows;
  if constexpr (Rows::PLAIN) {
    UNROLL for (int pass = 0; pass < PASSES; pass++)
      copy_async_or_zero(target(pass), codes + my_row_in(pass) * Rows::CODE_BYTES + 16 * my_chunk(), valid(pass));
  } else {
    uint4 decoded[PASSES];  // every row first, so that all the loads are in flight together
    UNROLL for (int pass = 0; pass < PASSES; pass++) {
      const int row = my_row_in(pass);
      decoded[pass] = Rows::decode(codes + row * Rows::CODE_BYTES, scales + row * Rows::SCALE_BYTES, my_chunk());
    }
    UNROLL for (int pass = 0; pass < PASSES; pass++) *reinterpret_cast<uint4*>(target(pass)) = decoded[pass];
    if (first_position < wanted.first || first_position + KEYS > wanted.end)
      UNROLL for (int pass = 0; pass < PASSES; pass++)
        if (!valid(pass)) *reinterpret_cast<uint4*>(target(pass)) = uint4{};
  }
}

// `queries` is the tile that has this warp's rows.
DEV void multiply_keys(float (&scores)[KEYS / 8][4], const u8* queries, const u8* keys) {
  if constexpr (BY_WARPGROUPS) {
    warpgroup_start_from_shared<Swizzled, HEAD_DIM / 16>(scores, queries, keys);
    warpgroup_finish(scores);
  } else {
    const int lane = lane_index();
    UNROLL for (int i = 0; i < KEYS / 2; i++) scores[i / 4][i % 4] = 0.f;
    UNROLL for (int k = 0; k < HEAD_DIM / 16; k++) {
      u32 a[4], b[4];
      load_blocks(a, queries + k / 4 * RUN_BYTES + place_of(16 * warp_index() % KEYS + lane % 16, k % 4 * 2 + lane / 16));
      UNROLL for (int n = 0; n < KEYS / 8; n += 2) {
        load_blocks(b, keys + k / 4 * RUN_BYTES + 1024 * n + place_of(lane / 16 * 8 + lane % 8, k % 4 * 2 + lane / 8 % 2));
        mma(scores[n], a, b[0], b[1]);
        mma(scores[n + 1], a, b[2], b[3]);
      }
    }
  }
}

DEV void multiply_values(float (&sums)[RUNS][8][4], const u32 (&weights)[KEYS / 16][4], const u8* values) {
  if constexpr (BY_WARPGROUPS) {
    UNROLL for (int run = 0; run < RUNS; run++) warpgroup_start<true, true, Swizzled>(sums[run], weights, values + run * RUN_BYTES);
    UNROLL for (int run = 0; run < RUNS; run++) warpgroup_finish(sums[run]);
  } else {
    UNROLL for (int k = 0; k < KEYS / 16; k++)
      UNROLL for (int n = 0; n < CHUNKS; n += 2) {
        u32 b[4];
        load_blocks_transposed(b, values + n / 8 * RUN_BYTES + 2048 * k + place_of(lane_index() % 16, n % 8 + lane_index() / 16));
        mma(sums[n / 8][n % 8], weights[k], b[0], b[1]);
        mma(sums[n / 8][n % 8 + 1], weights[k], b[2], b[3]);
      }
  }
}

KERNEL(THREADS, 1) attend(const bf16* queries, const Span* spans, int width, int splits, float* sums, float* weights,
                          u8* pages, const int* page_table, int table_pitch) {
  release_next();
  await_previous();
  const KvCache cache{pages, page_table, table_pitch};
  const Assignment work(spans, width, splits, 16 * WARPS);
  if (work.is_idle()) return work.report_idle(weights);
  const int warp_row = work.first_row + 16 * warp_index(), my_row = warp_row + lane_index() / 4;
  auto page_at = [&](int position) { return cache.page(work.span.slot, work.head, min(position, work.wanted.end - 1)); };
  auto fetch = [&](u8* stage, u8* page, int position) {
    if (position < work.wanted.end) {
      fetch_tile<Keys>(stage, page, position, work.wanted);
      fetch_tile<Values>(stage + TILE_BYTES, page, position, work.wanted);
    }
    commit_copies();
  };
  // One warpgroup decodes while the other multiplies, so that neither the tensor cores nor the others stand idle.
  const bool fetches_last = !(Keys::Rows::PLAIN && Values::Rows::PLAIN) && WARPS == 8 && warp_index() < 4;

  u8* const stages = shared_memory() + (BY_WARPGROUPS ? -shared_address(shared_memory()) % 1024 : 0);
  u8* const staged_queries = stages + 2 * STAGE_BYTES + 16 * warp_index() / KEYS * TILE_BYTES;
  for (int pass = 0; pass < 2 * PASSES; pass++)
    copy_async(staged_queries + place_of(16 * warp_index() % KEYS + my_row_in(pass), my_chunk()),
               queries + work.head_index(warp_row + my_row_in(pass)) * HEAD_DIM + 8 * my_chunk());
  fetch(stages, page_at(work.first_position), work.first_position);

  Softmax<RUNS> softmax;
  u8* next_page = page_at(work.first_position + work.stride);
  UNROLL_BY(1) for (int position = work.first_position, stage = 0; position < work.wanted.end; position += work.stride, stage ^= 1) {
    const u8* keys = stages + stage * STAGE_BYTES;
    u8 *const spare = stages + (stage ^ 1) * STAGE_BYTES, *const page = next_page;
    next_page = page_at(position + 2 * work.stride);
    await_copies<0>();
    if constexpr (BY_WARPGROUPS) publish_to_warpgroups();
    __syncthreads();  // this stage has arrived for all threads, and none still reads the spare one
    if (!fetches_last) fetch(spare, page, position + work.stride);

    float scores[KEYS / 8][4];
    multiply_keys(scores, staged_queries, keys);
    if (work.needs_mask(warp_row, warp_row + 15, position)) {
      const Range seen[2] = {work.seen_by(my_row), work.seen_by(my_row + 8)};
      UNROLL for (int n = 0; n < KEYS / 8; n++)
        UNROLL for (int i = 0; i < 4; i++)
          if (!seen[i / 2].holds(position + 8 * n + lane_index() % 4 * 2 + i % 2)) scores[n][i] = -infinity();
    }

    u32 tile_weights[KEYS / 16][4];
    softmax.weigh(scores, tile_weights);
    if (blockIdx.y % 4 == 0)  // for its neighbours too, which read the same pages at about the same time
      for (int line = 128 * threadIdx.x; line < Values::END; line += 128 * THREADS) prefetch(next_page + line);
    multiply_values(softmax.sums, tile_weights, keys + TILE_BYTES);
    if (fetches_last) fetch(spare, page, position + work.stride);
  }

  UNROLL for (int h = 0; h < 2; h++) {
    const float summary[2] = {softmax.largest[h], warp_sum<4>(softmax.weight[h])};
    if (my_row + 8 * h >= work.end_row) continue;
    const u64 index = work.result_index(my_row + 8 * h);
    if (lane_index() % 4 == 0) store(weights + 2 * index, summary);
    UNROLL for (int n = 0; n < CHUNKS; n++) {
      const float pair[2] = {softmax.sums[n / 8][n % 8][2 * h], softmax.sums[n / 8][n % 8][2 * h + 1]};
      store(sums + index * HEAD_DIM + 8 * n + lane_index() % 4 * 2, pair);
    }
  }
}
