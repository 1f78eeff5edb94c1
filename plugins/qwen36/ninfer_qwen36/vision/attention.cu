// The vision tower's FlashAttention, which is bidirectional among the patches of each picture. PatchAttention in
// attention.py sets the constants.
//
// Keys and values are stored as the tensor cores read them: [HEADS][patches / 8][CHUNKS] blocks, each of 8 patches by
// 8 elements. So a stage is one straight copy, and shared memory needs neither padding nor a swizzle.
#include "patches.cuh"

constexpr int HIDDEN = HEADS * HEAD_DIM, CHUNKS = HEAD_DIM / 8;
constexpr int BLOCK_BYTES = 128, GROUP_BYTES = CHUNKS * BLOCK_BYTES;  // a group is 8 patches

// Adds the QKV bias, applies 2-D RoPE, and stores the heads. The grid is (groups of a slab, chunks of all heads / 16).
// A thread has one chunk of one patch's queries, keys and values. A dot product takes elements in any order, so a chunk
// of queries or keys is four rotary pairs. `padded` is the clip's number of patches, rounded up to whole groups. Keys
// and values past the last patch become zeros.
KERNEL(128) store_heads(const bf16* qkv, const float* bias, const float* frequencies, int first_patch, int count,
                        int height, int width, bf16* queries, bf16* keys, bf16* values, int padded) {
  release_next();
  await_previous();
  const int row = 8 * blockIdx.x + threadIdx.x % 8, patch = first_patch + row;
  const int job = 16 * blockIdx.y + threadIdx.x / 8, head = job / CHUNKS, chunk = job % CHUNKS;
  if (head >= HEADS) return;
  float turned[2][8] = {}, value[8] = {};
  if (row < count) {
    auto read = [&](auto& out, int column) {
      constexpr int N = sizeof(out) / sizeof(float);
      float offsets[N];
      load(out, qkv + row * 3 * HIDDEN + head * HEAD_DIM + column);
      load(offsets, bias + head * HEAD_DIM + column);
      UNROLL for (int i = 0; i < N; i++) out[i] += offsets[i];
    };
    float firsts[2][4], seconds[2][4], speeds[4];
    UNROLL for (int part = 0; part < 2; part++) {
      read(firsts[part], part * HIDDEN + 4 * chunk);
      read(seconds[part], part * HIDDEN + 4 * chunk + HEAD_DIM / 2);
    }
    read(value, 2 * HIDDEN + 8 * chunk);
    load(speeds, frequencies + 4 * chunk);
    const Place at(patch, height, width);
    UNROLL for (int i = 0; i < 4; i++) {
      float sine, cosine;
      sine_and_cosine((4 * chunk + i < HEAD_DIM / 4 ? at.row : at.column) * speeds[i], sine, cosine);
      UNROLL for (int part = 0; part < 2; part++) {
        turned[part][i] = firsts[part][i] * cosine - seconds[part][i] * sine;
        turned[part][4 + i] = seconds[part][i] * cosine + firsts[part][i] * sine;
      }
    }
    store(queries + row * HIDDEN + head * HEAD_DIM + 8 * chunk, turned[0]);
  }
  const int index = (head * padded + patch / 8 * 8) * HEAD_DIM + 64 * chunk + patch % 8 * 8;
  store(keys + index, turned[1]);
  store(values + index, value);
}

constexpr int THREADS = 32 * WARPS, WARP_ROWS = 16 * M_TILES;
constexpr int KEYS = 64 / M_TILES;                              // in a tile, so that its scores take 32 registers
constexpr int HALF_STAGE_BYTES = STAGE_KEYS / 8 * GROUP_BYTES;  // a stage is its keys, then its values

// An mma step takes 16 elements. With a head of 72, the last step pairs zeros in the queries with whichever block
// follows.
constexpr int HEAD_STEPS = (CHUNKS + 1) / 2;

// For each of a warp's M_TILES tiles of 16 rows, computes sums = A times a tile of keys or, with VALUES, sums += A
// times a tile of values.
template <bool VALUES, int N, int STEPS>
DEV void multiply(float (&sums)[M_TILES][N][4], const u32 (&a)[M_TILES][STEPS][4], const u8* b) {
  constexpr int ALONG = VALUES ? GROUP_BYTES : BLOCK_BYTES, ACROSS = VALUES ? BLOCK_BYTES : GROUP_BYTES;
  if constexpr (BY_WARPGROUPS) {
    UNROLL for (int s = 0; s < M_TILES; s++) {
      warpgroup_start<VALUES, VALUES, InBlocks<ALONG, ACROSS>>(sums[s], a[s], b);
      warpgroup_finish(sums[s]);
    }
  } else {
    const int lane = lane_index();
    u32 blocks[4];
    if constexpr (VALUES) {
      UNROLL for (int k = 0; k < STEPS; k += 2) {
        UNROLL for (int n = 0; n < N; n++) {
          load_blocks_transposed(blocks, b + (2 * k + lane / 8) * ALONG + n * ACROSS + lane % 8 * 16);
          UNROLL for (int i = 0; i < 2; i++) {
            UNROLL for (int s = 0; s < M_TILES; s++) mma(sums[s][n], a[s][k + i], blocks[2 * i], blocks[2 * i + 1]);
          }
        }
      }
    } else {
      UNROLL for (int i = 0; i < M_TILES * N * 4; i++) sums[i / (4 * N)][i / 4 % N][i % 4] = 0.f;
      UNROLL for (int k = 0; k < STEPS; k++) {
        UNROLL for (int n = 0; n < N; n += 2) {
          load_blocks(blocks, b + (n + lane / 16) * ACROSS + 2 * k * ALONG + lane % 16 * 16);
          UNROLL for (int i = 0; i < 2; i++) {
            UNROLL for (int s = 0; s < M_TILES; s++) mma(sums[s][n + i], a[s][k], blocks[2 * i], blocks[2 * i + 1]);
          }
        }
      }
    }
  }
}

// The online softmax of a warp's rows. Of each tile of 16 rows, a lane has rows g and g + 8, which are called its
// halves.
struct Softmax {
  // Rescaling is lazy: weights may grow to 2^8 before their base is raised, so nearly every tile skips the rescaling of
  // the sums.
  static constexpr float HEADROOM = 8.f, NO_BASE = -1e30f;

  float sums[M_TILES][CHUNKS][4];  // the accumulator of values times weights
  float base[M_TILES][2];          // the scaled score whose weight is 1
  float weight[M_TILES][2];        // this lane's part of the sum of the weights

  // Turns a tile's scores into weights, laid out as the next product takes them.
  DEV void weigh(const float (&scores)[M_TILES][KEYS / 8][4], u32 (&weights)[M_TILES][KEYS / 16][4]) {
    float tops[M_TILES][2];
    bool overflows = false;
    each_half([&](int s, int h) {
      float top = fmaxf(scores[s][0][2 * h], scores[s][0][2 * h + 1]);
      UNROLL for (int n = 1; n < KEYS / 8; n++) top = fmaxf(top, fmaxf(scores[s][n][2 * h], scores[s][n][2 * h + 1]));
      tops[s][h] = top * SCORE_SCALE;
      overflows |= tops[s][h] > base[s][h] + HEADROOM;
    });
    if (__any_sync(ALL_LANES, overflows)) {
      each_half([&](int s, int h) {
        const float raised = fmaxf(base[s][h], warp_max<4>(tops[s][h])), shrink = fast_exp2(base[s][h] - raised);
        base[s][h] = raised;
        weight[s][h] *= shrink;
        UNROLL for (int n = 0; n < CHUNKS; n++) {
          sums[s][n][2 * h] *= shrink;
          sums[s][n][2 * h + 1] *= shrink;
        }
      });
    }
    each_half([&](int s, int h) {
      UNROLL for (int n = 0; n < KEYS / 8; n++) {
        const float first = fast_exp2(fmaf(scores[s][n][2 * h], SCORE_SCALE, -base[s][h]));
        const float second = fast_exp2(fmaf(scores[s][n][2 * h + 1], SCORE_SCALE, -base[s][h]));
        weight[s][h] += first + second;
        weights[s][n / 2][n % 2 * 2 + h] = pack_pair(first, second);
      }
    });
  }

  template <typename Visit>
  static DEV void each_half(Visit visit) {
    UNROLL for (int s = 0; s < M_TILES; s++) { UNROLL for (int h = 0; h < 2; h++) visit(s, h); }
  }
};

// The grid is (blocks of rows from `start` on, HEADS). `rows` is [patches][HIDDEN], and holds the queries, which the
// results replace. A picture has `size` patches, and a block's rows may lie in several pictures. Keys and values are
// double-buffered with cp.async.
KERNEL(THREADS, BY_WARPGROUPS ? 1 : 2) attend(bf16* rows, const u8* keys, const u8* values, int patches, int size,
                                              int start) {
  release_next();
  await_previous();
  const int first_row = start + blockIdx.x * WARPS * WARP_ROWS;
  const int last_row = min(first_row + WARPS * WARP_ROWS, patches) - 1;
  const int first_key = first_row / size * size, end_key = (last_row / size + 1) * size;
  const int first_common = end_key - size, end_common = first_key + size;  // keys that every row sees, if any
  auto row_of = [&](int s, int h) { return first_row + warp_index() * WARP_ROWS + 16 * s + 8 * h + lane_index() / 4; };
  auto pairs_of = [&](int row) {
    return reinterpret_cast<u32*>(rows + row * HIDDEN + blockIdx.y * HEAD_DIM) + lane_index() % 4;
  };

  auto fetch = [&](int key, int stage) {
    const int from = (blockIdx.y * ceil_div(patches, 8) + key / 8) * GROUP_BYTES;
    const int wanted_bytes = ceil_div(end_key - key, 8) * GROUP_BYTES;
    u8* to = shared_memory() + stage * 2 * HALF_STAGE_BYTES;
    UNROLL for (int pass = 0; pass < ceil_div(HALF_STAGE_BYTES, 16 * THREADS); pass++) {
      const int offset = 16 * (pass * THREADS + threadIdx.x);
      if (16 * THREADS * (pass + 1) > HALF_STAGE_BYTES && offset >= HALF_STAGE_BYTES) break;
      copy_async_or_zero(to + offset, keys + from + offset, offset < wanted_bytes);
      copy_async_or_zero(to + HALF_STAGE_BYTES + offset, values + from + offset, offset < wanted_bytes);
    }
    commit_copies();
  };
  fetch(first_key / 8 * 8, 0);

  u32 queries[M_TILES][HEAD_STEPS][4] = {};
  Softmax softmax = {};
  Softmax::each_half([&](int s, int h) {
    softmax.base[s][h] = Softmax::NO_BASE;
    if (row_of(s, h) <= last_row) {
      UNROLL for (int n = 0; n < CHUNKS; n++) queries[s][n / 2][n % 2 * 2 + h] = pairs_of(row_of(s, h))[4 * n];
    }
  });

  for (int staged = first_key / 8 * 8, stage = 0; staged < end_key; staged += STAGE_KEYS, stage ^= 1) {
    await_copies<0>();
    if constexpr (BY_WARPGROUPS) publish_to_warpgroups();
    __syncthreads();  // this stage has arrived for all threads, and none still reads the other
    if (staged + STAGE_KEYS < end_key) fetch(staged + STAGE_KEYS, stage ^ 1);
    UNROLL_BY(1) for (int key = staged; key < min(staged + STAGE_KEYS, end_key); key += KEYS) {
      const u8* tile = shared_memory() + stage * 2 * HALF_STAGE_BYTES + (key - staged) / 8 * GROUP_BYTES;
      float scores[M_TILES][KEYS / 8][4];
      multiply<false>(scores, queries, tile);
      if (key < first_common || key + KEYS > end_common) {
        Softmax::each_half([&](int s, int h) {
          const int lane_key = key + lane_index() % 4 * 2 - row_of(s, h) / size * size;  // within the row's picture
          UNROLL for (int n = 0; n < KEYS / 8; n++) {  // pictures have an even size, so a pair is in or out together
            if (static_cast<u32>(lane_key + 8 * n) >= size) scores[s][n][2 * h] = scores[s][n][2 * h + 1] = -infinity();
          }
        });
      }
      u32 weights[M_TILES][KEYS / 16][4];
      softmax.weigh(scores, weights);
      multiply<true>(softmax.sums, weights, tile + HALF_STAGE_BYTES);
    }
  }

  Softmax::each_half([&](int s, int h) {
    const float inverse = 1.f / warp_sum<4>(softmax.weight[s][h]);
    if (row_of(s, h) <= last_row) {
      UNROLL for (int n = 0; n < CHUNKS; n++) {
        pairs_of(row_of(s, h))[4 * n] =
            pack_pair(softmax.sums[s][n][2 * h] * inverse, softmax.sums[s][n][2 * h + 1] * inverse);
      }
    }
  });
}
