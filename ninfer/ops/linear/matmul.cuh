// One thread block of the decode matmul: a weight-only (W4A16 and the like) split-K matmul for a few tokens, which is
// bound by the bandwidth of reading the weights.
//
// A block owns some tiles of 16 rows. Of each tile it takes the records whose index modulo SPLITS is its split, so that
// all blocks sweep memory together. It streams those, and the same columns of the tokens, through a cp.async pipeline
// of STAGES stages in shared memory. A stage is STAGE_RECORDS records of each tile. Even warps take a record's first
// slice and odd warps its second, and dequantise it into registers as the A operand of mma.sync; the tokens are B. Of
// the constants, only SPLITS changes a token's sums, which keeps the matmul batch-invariant.
//
// Tiling.constants in tiling.py sets the constants.
#include "sum_scales.cuh"

constexpr int THREADS = 64 * ROW_WARPS;
constexpr int TOKEN_GROUPS = ceil_div(TOKENS, 8);  // an mma takes 8 tokens, and a block of only 4 repeats them
constexpr int STEPS = RECORDS / SPLITS / STAGE_RECORDS;
constexpr int TOKEN_BYTES = 2 * RECORD_COLUMNS;  // of one record index
static_assert(STEPS * SPLITS * STAGE_RECORDS == RECORDS, "uneven splits");

// An XOR swizzle gives the place of 16 bytes of a token in a stage, so that eight tokens' equal chunks lie in different
// banks. Padding the rows would not do: cp.async is far slower when a line of 128 bytes in global memory is not one
// line in shared memory too.
DEV int place_of_chunk(int token, int chunk) { return token * TOKEN_BYTES + 16 * (chunk ^ token % 8); }

template <typename BlockRange>
struct Block {
  using Weights = typename BlockRange::Weights;
  using Format = typename Weights::Format;
  static constexpr int TILES = BlockRange::BLOCK_TILES, WARP_TILES = ceil_div(TILES, ROW_WARPS);
  static constexpr int WEIGHT_BYTES = TILES * Format::RECORD_BYTES;  // of one record index; its tokens follow them
  static constexpr int TOKENS_AT = ceil_div(WEIGHT_BYTES, 128) * 128;
  static constexpr int RECORD_PITCH = TOKENS_AT + TOKENS * TOKEN_BYTES, STAGE_BYTES = STAGE_RECORDS * RECORD_PITCH;
  static constexpr int SUM_PITCH = TILES * TILE_ROWS + 4;

  const u8* matrix;
  int tokens;  // how many this block serves
  int first_tile;
  int warp;  // read through a shuffle, so that the compiler knows it is the same in all lanes
  float sums[WARP_TILES][TOKEN_GROUPS][4];

  static constexpr int CHUNKS = RECORD_COLUMNS / 8;  // of 16 bytes, in one token's part of a record
  static constexpr int PASS_TOKENS = THREADS / CHUNKS, PASSES = ceil_div(TOKENS, PASS_TOKENS);

  // These point at what this thread copies next. Each fetch advances them by a record, so the main loop computes no
  // addresses.
  const u8* next_weights;
  const bf16* next_tokens;
  int next_column, token_offsets[PASSES];

  // The block's token t is row row_of(t) of `x`.
  template <typename RowOf>
  DEV Block(const u8* matrix, const bf16* x, RowOf row_of, int tokens, int first_tile, int first_record)
      : matrix(matrix), tokens(tokens), first_tile(first_tile), warp(__shfl_sync(ALL_LANES, warp_index(), 0)), sums{} {
    const int token = threadIdx.x / CHUNKS;
    next_weights = Weights::record(matrix, first_record, first_tile) + 16 * threadIdx.x;
    next_column = first_record * RECORD_COLUMNS + threadIdx.x % CHUNKS * 8;
    next_tokens = x + row_of(token) * COLUMNS + next_column;
    UNROLL for (int pass = 0; pass < PASSES; pass++) {
      token_offsets[pass] = (row_of(token + pass * PASS_TOKENS) - row_of(token)) * COLUMNS;
    }
  }

  DEV void fetch_weights(u8* stage) {
    UNROLL for (int record = 0; record < STAGE_RECORDS; record++, next_weights += SPLITS * Weights::PITCH) {
      UNROLL for (int done = 0; done < WEIGHT_BYTES; done += 16 * THREADS) {
        copy_async(stage + record * RECORD_PITCH + done + 16 * threadIdx.x, next_weights + done,
                   done + 16 * THREADS <= WEIGHT_BYTES || done + 16 * threadIdx.x < WEIGHT_BYTES);
      }
    }
  }

  // The rows of absent tokens are left as they are, which is safe because each token has its own column of the mma's
  // result.
  DEV void fetch_tokens(u8* stage) {
    const int token = threadIdx.x / CHUNKS;
    UNROLL for (int record = 0; record < STAGE_RECORDS; record++) {
      UNROLL for (int pass = 0; pass < PASSES; pass++) {
        const int eights = pass * PASS_TOKENS / 8 * 8;  // added apart, so that most passes differ by a constant
        u8* to = stage + record * RECORD_PITCH + TOKENS_AT + eights * TOKEN_BYTES +
                 place_of_chunk(token + pass * PASS_TOKENS - eights, threadIdx.x % CHUNKS);
        const bool present = token + pass * PASS_TOKENS < tokens;
        if constexpr (COLUMNS % RECORD_COLUMNS == 0) copy_async(to, next_tokens + token_offsets[pass], present);
        else if (present) copy_async_or_zero(to, next_tokens + token_offsets[pass], next_column < COLUMNS);
      }
      next_tokens += SPLITS * RECORD_COLUMNS;
      next_column += SPLITS * RECORD_COLUMNS;
    }
  }

  // Returns this warp's m-th tile, counted within the block. Some warps have fewer than WARP_TILES.
  DEV int warp_tile(int m) const { return m * ROW_WARPS + warp / 2; }
  DEV bool has_tile(int m) const { return (m + 1) * ROW_WARPS <= TILES || warp_tile(m) < TILES; }

  DEV void multiply_record(const u8* from) {
    const int index = warp % 2;  // of the slice
    u32 b[TOKEN_GROUPS][2][4];   // [8 tokens][32 columns]
    const int token = lane_index() % (TOKENS < 8 ? TOKENS : 8), chunk = 8 * index + lane_index() / 8;
    UNROLL for (int n = 0; n < TOKEN_GROUPS; n++) {
      UNROLL for (int half = 0; half < 2; half++) {
        load_blocks(b[n][half], from + TOKENS_AT + 8 * n * TOKEN_BYTES + place_of_chunk(token, chunk + 4 * half));
      }
    }

    UNROLL for (int m = 0; m < WARP_TILES; m++) {
      if (!has_tile(m)) break;
      const auto slice = Format::decode(from + warp_tile(m) * Format::RECORD_BYTES, index);
      UNROLL for (int n = 0; n < TOKEN_GROUPS; n++) {
        auto step = [&](float (&into)[4], int k) {
          mma(into, slice.pairs + 4 * k, b[n][k / 2][k % 2 * 2], b[n][k / 2][k % 2 * 2 + 1]);
        };
        if constexpr (Format::GROUPS == 0) {
          UNROLL for (int k = 0; k < 4; k++) step(sums[m][n], k);
        } else {
          constexpr int GROUP_STEPS = 4 / Format::GROUPS;
          UNROLL for (int group = 0; group < Format::GROUPS; group++) {
            float group_sums[4] = {};
            UNROLL for (int k = 0; k < GROUP_STEPS; k++) step(group_sums, group * GROUP_STEPS + k);
            UNROLL for (int i = 0; i < 4; i++) {
              sums[m][n][i] = fmaf(group_sums[i], slice.scales[group][i / 2], sums[m][n][i]);
            }
          }
        }
      }
    }
  }

  // The main loop. It calls after_wait() after the PDL wait, when earlier kernels' results may be read. Copies that
  // after_wait() starts are part of the first stage.
  template <int EARLY = EARLY_STAGES, typename AfterWait>
  DEV void multiply(AfterWait after_wait) {
    u8* const ring = shared_memory();
    if (Format::ROW_SCALES)
      SumScales::of_block().fetch_rows(Weights::row_scales(matrix) + first_tile * TILE_ROWS, TILES * TILE_ROWS);
    // Weights do not depend on earlier kernels, so with PDL, EARLY stages of them are fetched while those finish. They
    // all belong to the first cp.async group and so delay the first step: a kernel that does not start early is better
    // off with none.
    UNROLL for (int step = 0; step < EARLY && step < STEPS; step++) fetch_weights(ring + step * STAGE_BYTES);
    await_previous();
    UNROLL for (int step = 0; step < STAGES - 1; step++) {
      if (step < STEPS) fetch_tokens(ring + step * STAGE_BYTES);
      if (step < STEPS && step >= EARLY) fetch_weights(ring + step * STAGE_BYTES);
      if (step == 0) after_wait();
      commit_copies();
    }
    int current = 0, spare = (STAGES - 1) * STAGE_BYTES;
    UNROLL_BY(1) for (int left = STEPS; left > 0; left--) {
      await_copies<STAGES - 2>();
      __syncthreads();  // `current` has arrived for all threads, and none still reads `spare`
      if (left >= STAGES) {
        fetch_tokens(ring + spare);
        fetch_weights(ring + spare);
      }
      commit_copies();
      UNROLL for (int record = 0; record < STAGE_RECORDS; record++) {
        multiply_record(ring + current + record * RECORD_PITCH);
      }
      spare = current;
      current = current == (STAGES - 1) * STAGE_BYTES ? 0 : current + STAGE_BYTES;
    }
  }

  // The epilogue adds up the even and the odd warps through shared memory, and applies the scales. The block's tiles
  // are those from `out_tile` on of row row_of(t) of `out`. That row is split-K partial sums, float [SPLITS][ROWS], or
  // for a paired matrix the fused SwiGLU, bfloat16 [GATED_WIDTH]. Thread t gives `token_scale` for token t.
  template <typename RowOf>
  DEV void write(void* out, RowOf row_of, int out_tile, float token_scale) const {
    SumScales& scales = SumScales::of_block();
    if (threadIdx.x < tokens) scales.of_token[threadIdx.x] = token_scale;
    auto partial = reinterpret_cast<float (*)[TOKENS][SUM_PITCH]>(shared_memory());
    __syncthreads();
    UNROLL for (int m = 0; m < WARP_TILES; m++) {
      UNROLL for (int n = 0; n < TOKEN_GROUPS; n++) {
        UNROLL for (int i = 0; i < 4; i++) {
          const int token = 8 * n + lane_index() % 4 * 2 + i % 2;
          const int row = warp_tile(m) * TILE_ROWS + lane_index() / 4 + i / 2 * 8;
          if (has_tile(m) && token < tokens) partial[warp % 2][token][row] = sums[m][n][i];
        }
      }
    }
    __syncthreads();

    auto total = [&](float (&values)[4], int token, int row) {
      float odd[4];
      load(values, &partial[0][token][row]);
      load(odd, &partial[1][token][row]);
      UNROLL for (int i = 0; i < 4; i++) {
        values[i] = (values[i] + odd[i]) * scales.of_token[token] * (Format::ROW_SCALES ? scales.of_row[row + i] : 1.f);
      }
    };
    constexpr int OUTPUTS = TILES * TILE_ROWS / (GATED_WIDTH ? 2 : 1);
    UNROLL_BY(1) for (u32 item = 4 * threadIdx.x; item < tokens * OUTPUTS; item += 4 * THREADS) {
      const int token = item / OUTPUTS, output = item % OUTPUTS;
      const u64 row = row_of(token);
      float values[4];
      if constexpr (GATED_WIDTH != 0) {
        const int gate_row = output / TILE_ROWS * 2 * TILE_ROWS + output % TILE_ROWS;
        const int column = out_tile / 2 * TILE_ROWS + output;
        float gates[4];
        total(gates, token, gate_row);
        total(values, token, gate_row + TILE_ROWS);
        UNROLL for (int i = 0; i < 4; i++) values[i] *= silu(gates[i]);
        if (column < GATED_WIDTH) store(static_cast<bf16*>(out) + row * GATED_WIDTH + column, values);
      } else {
        const int column = out_tile * TILE_ROWS + output;
        total(values, token, output);
        store(static_cast<float*>(out) + (row * SPLITS + blockIdx.y) * ROWS + column, values);
      }
    }
  }
};
