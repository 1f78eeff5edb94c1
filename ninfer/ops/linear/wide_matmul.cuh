// One thread block of the fused weight-only matmul (W4A16 and the like) for tens to hundreds of tokens, where
// arithmetic matters as much as reading the weights. WideTiling in wide_tiling.py sets the constants.
//
// A block has TOKENS tokens and a few tiles of 16 rows, WARP_TILES for each warp. It streams the tokens' columns and
// the tiles' weights, one record index at a time, through a cp.async pipeline of STAGES stages in shared memory.
// Weights are dequantised into registers as the A operand, and the tokens are B, for mma.sync or, on Hopper, for wgmma.
//
// In a round, a token's sums have the same bits as in matmul.cuh, which keeps it batch-invariant: even and odd slices
// are accumulated separately, and a group's scale is applied to its float32 sum. Prefill need not match those bits, so
// its weights are PRESCALED: multiplied by their scales as they are decoded, which frees registers for twice as many
// tokens.
#include "norm_scale.cuh"

constexpr int THREADS = 32 * WARPS, STEPS = RECORDS / SPLITS;
// A warp has SETS sets of accumulators for each tile: one each for the even and the odd slices or, if PRESCALED, one
// for every SET_TOKENS tokens.
constexpr int SETS = PRESCALED ? TOKENS / 64 : 2, SET_TOKENS = PRESCALED ? TOKENS / SETS : TOKENS;
constexpr int TOKEN_GROUPS = SET_TOKENS / 8;
constexpr int SLICE_BYTES = 2 * SLICE_COLUMNS * TOKENS;  // of the tokens; a stage has two slices, then the weights
static_assert(TOKENS <= THREADS && STEPS * SPLITS == RECORDS && WARPS % 4 == 0 &&
              (PRESCALED || (BY_WARPGROUPS && WARP_TILES == 1)));

// Returns the place of 16 bytes of a token in a slice, under the 128-byte swizzle (Swizzled in ptx.cuh).
DEV int place_of_chunk(int token, int chunk) { return 128 * token + 16 * (chunk ^ token % 8); }

template <typename BlockRange>
struct Block {
  using Weights = typename BlockRange::Weights;
  using Format = typename Weights::Format;
  using Decoded = Slice<Format::GROUPS>;
  static constexpr bool SCALES_SUMS = Format::GROUPS > 0 && !PRESCALED;
  static constexpr int TILES = BlockRange::BLOCK_TILES, WEIGHT_BYTES = TILES * Format::RECORD_BYTES;
  static constexpr int GROUPS = SCALES_SUMS ? Format::GROUPS : 1, GROUP_STEPS = 4 / GROUPS;
  static constexpr int PASS_TOKENS = THREADS / 16;
  static_assert(2 * SLICE_BYTES + WEIGHT_BYTES <= STAGE_BYTES);

  u8* ring;
  int tokens;  // how many this block serves
  int warp;    // read through a shuffle, so that the compiler knows it is the same in all lanes
  float sums[SETS][WARP_TILES][TOKEN_GROUPS][4] = {};

  // These point at what this thread copies next. Each fetch advances them by a record, so the main loop computes no
  // addresses.
  const u8* next_weights;
  const bf16* next_tokens;
  int next_column, token_offsets[ceil_div(TOKENS, PASS_TOKENS)];

  // The block's token t is row row_of(t) of `x`.
  template <typename RowOf>
  DEV Block(const u8* matrix, const bf16* x, RowOf row_of, int tokens, int first_tile, int first_record)
      : ring(shared_memory() + (BY_WARPGROUPS ? -shared_address(shared_memory()) % 1024 : 0)), tokens(tokens),
        warp(__shfl_sync(ALL_LANES, warp_index(), 0)) {
    next_weights = Weights::record(matrix, first_record, first_tile) + 16 * threadIdx.x;
    next_column = first_record * RECORD_COLUMNS + threadIdx.x % 16 * 8;
    const int token = threadIdx.x / 16;
    next_tokens = x + row_of(token) * COLUMNS + next_column;
    UNROLL for (int done = 0; done < TOKENS; done += PASS_TOKENS) {
      token_offsets[done / PASS_TOKENS] = (row_of(token + done) - row_of(token)) * COLUMNS;
    }
  }

  DEV void fetch_weights(u8* stage) {
    UNROLL for (int done = 0; done < WEIGHT_BYTES; done += 16 * THREADS) {
      copy_async(stage + 2 * SLICE_BYTES + done + 16 * threadIdx.x, next_weights + done,
                 done + 16 * THREADS <= WEIGHT_BYTES || done + 16 * threadIdx.x < WEIGHT_BYTES);
    }
    next_weights += SPLITS * Weights::PITCH;
  }

  // The rows of absent tokens are left as they are, which is safe because each token has its own column of the mma's
  // result.
  DEV void fetch_tokens(u8* stage) {
    const int token = threadIdx.x / 16, chunk = threadIdx.x % 16;
    u8* const to = stage + chunk / 8 * SLICE_BYTES + place_of_chunk(token, chunk % 8);
    UNROLL for (int done = 0; done < TOKENS; done += PASS_TOKENS) {
      const bf16* const from = next_tokens + token_offsets[done / PASS_TOKENS];
      const bool present = done + token < tokens;
      if constexpr (COLUMNS % RECORD_COLUMNS == 0) copy_async(to + 128 * done, from, present);
      else if (present) copy_async_or_zero(to + 128 * done, from, next_column < COLUMNS);
    }
    next_tokens += SPLITS * RECORD_COLUMNS;
    next_column += SPLITS * RECORD_COLUMNS;
  }

  // Returns this warp's m-th tile, counted within the block. A warp that has none repeats the last tile, and its sums
  // are dropped.
  DEV int warp_tile(int m) const { return m * WARPS + warp; }

  DEV void decode(Decoded (&slices)[WARP_TILES], const u8* stage, int index) const {
    UNROLL for (int m = 0; m < WARP_TILES; m++) {
      slices[m] = Format::decode(stage + 2 * SLICE_BYTES + min(warp_tile(m), TILES - 1) * Format::RECORD_BYTES, index);
      if constexpr (PRESCALED && Format::GROUPS > 0) apply_scales(slices[m]);
    }
  }

  // A scale has more bits than a bfloat16, so it is split in two, and each weight is rounded about once.
  static DEV void apply_scales(Decoded& slice) {
    UNROLL for (int group = 0; group < Format::GROUPS; group++) {
      const auto& scales = slice.scales[group];
      const u32 high = pack_pair(scales[0], scales[1]);
      const u32 low = pack_pair(scales[0] - first_of(high), scales[1] - second_of(high));
      UNROLL for (int i = 0; i < 16 / Format::GROUPS; i++) {
        u32& pair = slice.pairs[16 / Format::GROUPS * group + i];
        pair = fma_pairs(pair, twice(high, i % 2), fma_pairs(pair, twice(low, i % 2), 0x80008000));
      }
    }
  }

  static DEV const auto& steps_of(const Decoded& slice, int group) {
    return reinterpret_cast<const u32(*)[GROUP_STEPS][4]>(slice.pairs)[group];
  }

  static DEV void add_scaled(float (&into)[4], const float (&group_sums)[4], const float (&scales)[2]) {
    UNROLL for (int i = 0; i < 4; i++) into[i] = fmaf(group_sums[i], scales[i / 2], into[i]);
  }

  // Adds the products of slice `index` to its sums. Calls meanwhile() once, while the tensor cores work.
  template <typename Meanwhile>
  DEV void multiply_slice(const Decoded (&slices)[WARP_TILES], const u8* stage, int index, Meanwhile meanwhile) {
    constexpr int PARTS = PRESCALED ? SETS : 1;  // of the tokens
    auto x = [&](int part) { return stage + index * SLICE_BYTES + 128 * SET_TOKENS * part; };
    auto& my_sums = *reinterpret_cast<float (*)[PARTS][WARP_TILES][TOKEN_GROUPS][4]>(sums[PRESCALED ? 0 : index]);
    if constexpr (SCALES_SUMS) {
      UNROLL for (int group = 0; group < GROUPS; group++) {
        float group_sums[TOKEN_GROUPS][4];
        warpgroup_start<false, false, Swizzled>(group_sums, steps_of(slices[0], group),
                                                x(0) + 32 * GROUP_STEPS * group);
        if (group == GROUPS - 1) meanwhile();
        warpgroup_finish(group_sums);
        UNROLL for (int n = 0; n < TOKEN_GROUPS; n++) {
          add_scaled(my_sums[0][0][n], group_sums[n], slices[0].scales[group]);
        }
      }
    } else if constexpr (BY_WARPGROUPS) {
      UNROLL for (int m = 0; m < WARP_TILES; m++) {
        UNROLL for (int part = 0; part < PARTS; part++) {
          warpgroup_start<true, false, Swizzled>(my_sums[part][m], steps_of(slices[m], 0), x(part));
        }
      }
      meanwhile();
      UNROLL for (int m = 0; m < WARP_TILES; m++) {
        UNROLL for (int part = 0; part < PARTS; part++) warpgroup_finish(my_sums[part][m]);
      }
    } else {
      UNROLL for (int eight = 0; eight < PARTS * TOKEN_GROUPS; eight++) {
        u32 b[2][4];  // [32 columns]
        UNROLL for (int half = 0; half < 2; half++) {
          load_blocks(b[half], x(0) + 1024 * eight + place_of_chunk(lane_index() % 8, lane_index() / 8 + 4 * half));
        }
        UNROLL for (int m = 0; m < WARP_TILES; m++) {
          UNROLL for (int k = 0; k < 4; k++) {
            mma(my_sums[eight / TOKEN_GROUPS][m][eight % TOKEN_GROUPS], slices[m].pairs + 4 * k, b[k / 2][k % 2 * 2],
                b[k / 2][k % 2 * 2 + 1]);
          }
        }
      }
      meanwhile();
    }
  }

  // Waits until all but the newest PENDING stages have arrived for every thread.
  template <int PENDING>
  DEV void await_stages() const {
    await_copies<PENDING>();
    if constexpr (BY_WARPGROUPS) publish_to_warpgroups();
    __syncthreads();
  }

  // The main loop. It calls after_wait() after the PDL wait, when earlier kernels' results may be read.
  template <typename AfterWait>
  DEV void multiply(AfterWait after_wait) {
    // Weights do not depend on earlier kernels, so with PDL some are fetched while those finish.
    UNROLL for (int step = 0; step < EARLY_STAGES && step < STEPS; step++) fetch_weights(ring + step * STAGE_BYTES);
    await_previous();
    UNROLL for (int step = 0; step < STAGES - 1; step++) {
      if (step < STEPS) fetch_tokens(ring + step * STAGE_BYTES);
      if (step < STEPS && step >= EARLY_STAGES) fetch_weights(ring + step * STAGE_BYTES);
      commit_copies();
    }
    after_wait();
    Decoded even[WARP_TILES], odd[WARP_TILES];
    if constexpr (DECODE_AHEAD) {
      await_stages<STAGES - 2>();
      decode(even, ring, 0);
    }
    int current = 0, spare = (STAGES - 1) * STAGE_BYTES;
    UNROLL_BY(1) for (int left = STEPS; left > 0; left--) {
      const int next = current == (STAGES - 1) * STAGE_BYTES ? 0 : current + STAGE_BYTES;
      auto refill = [&] {
        if (left >= STAGES) {
          fetch_tokens(ring + spare);
          fetch_weights(ring + spare);
        }
        commit_copies();
      };
      if constexpr (DECODE_AHEAD) {
        // Software pipelining: each slice is decoded while the one before it is multiplied.
        multiply_slice(even, ring + current, 0, [&] {
          decode(odd, ring + current, 1);
          await_stages<STAGES - 3>();  // `next` has arrived, and no thread still reads `spare`
        });
        multiply_slice(odd, ring + current, 1, [&] {
          refill();
          decode(even, ring + next, 0);
        });
      } else {
        await_stages<STAGES - 2>();  // `current` has arrived, and no thread still reads `spare`
        refill();
        decode(even, ring + current, 0);
        multiply_slice(even, ring + current, 0, [] {});
        decode(odd, ring + current, 1);
        multiply_slice(odd, ring + current, 1, [] {});
      }
      spare = current;
      current = next;
    }
  }

  // The epilogue applies the scales and transposes through shared memory. The block's tiles are those from `first_tile`
  // on of its segment, and from `out_tile` on of row row_of(t) of `out`. That row is [ROWS], or for a paired matrix the
  // fused SwiGLU [GATED_WIDTH].
  template <typename RowOf>
  DEV void write(Output* out, RowOf row_of, int out_tile, const u8* matrix, int first_tile,
                 const float* token_scales) const {
    const auto totals = reinterpret_cast<float (*)[TILES * TILE_ROWS + 4]>(ring);
    __syncthreads();
    UNROLL for (int m = 0; m < WARP_TILES; m++) {
      if (warp_tile(m) >= TILES) break;
      UNROLL for (int i = 0; i < 4; i++) {
        const int row = warp_tile(m) * TILE_ROWS + lane_index() / 4 + i / 2 * 8;
        const float row_scale = Weights::row_scale(matrix, first_tile * TILE_ROWS + row);
        UNROLL for (int eight = 0; eight < TOKENS / 8; eight++) {
          const int token = 8 * eight + lane_index() % 4 * 2 + i % 2, n = eight % TOKEN_GROUPS;
          const float sum =
              PRESCALED ? sums[eight / TOKEN_GROUPS][m][n][i] : sums[0][m][n][i] + sums[SETS - 1][m][n][i];
          totals[token][row] = sum * token_scales[token] * row_scale;
        }
      }
    }
    __syncthreads();

    constexpr int OUTPUTS = TILES * TILE_ROWS / (GATED_WIDTH ? 2 : 1);
    UNROLL_BY(2) for (u32 item = 4 * threadIdx.x; item < tokens * OUTPUTS; item += 4 * THREADS) {
      const int token = item / OUTPUTS, output = item % OUTPUTS;
      float values[4];
      if constexpr (GATED_WIDTH != 0) {
        const int gate_row = output / TILE_ROWS * 2 * TILE_ROWS + output % TILE_ROWS;
        const int column = out_tile / 2 * TILE_ROWS + output;
        float gates[4];
        load(gates, &totals[token][gate_row]);
        load(values, &totals[token][gate_row + TILE_ROWS]);
        UNROLL for (int i = 0; i < 4; i++) values[i] *= silu(gates[i]);
        if (column < GATED_WIDTH) store(out + static_cast<u64>(row_of(token)) * GATED_WIDTH + column, values);
      } else {
        load(values, &totals[token][output]);
        store(out + static_cast<u64>(row_of(token)) * ROWS + out_tile * TILE_ROWS + output, values);
      }
    }
  }
};
