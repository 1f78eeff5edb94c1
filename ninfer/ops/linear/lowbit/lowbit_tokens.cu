// Dynamic per-token quantisation of activations, for an 8 or 4-bit matmul (W8A8 or W4A4). lowbit/cuda.py sets the
// constants.
#include "lowbit.cuh"

constexpr int PASSES = ceil_div(PADDED_COLUMNS, 8 * THREADS);

// With a VALUE_COLUMN, SwiGLU is fused in: the input is a gate and its value, and this gives what gate.cu would have
// written.
DEV void read_activations(float (&values)[8], Input input, int token, int column) {
  if constexpr (VALUE_COLUMN == 0) {
    input.read(values, token, column);
  } else {
    const int gate_column = column / TILE_ROWS * TILE_ROWS * TILE_STEP + column % TILE_ROWS;
    float gates[8];
    input.read(gates, token, gate_column);
    input.read(values, token, gate_column + VALUE_COLUMN);
    UNROLL for (int i = 0; i < 8; i++) values[i] *= silu(gates[i]);
    if constexpr (INTEGER) {
      UNROLL for (int i = 0; i < 8; i++) values[i] = first_of(to_bf16(values[i]));
    }
  }
}

// The Hadamard rotation spreads outliers before INT8 rounding. Eight lanes hold its 64 columns.
DEV void rotate(float (&values)[8]) {
  mix_values<1>(values);
  mix_values<2>(values);
  mix_values<4>(values);
  mix_lanes<1>(values);
  mix_lanes<2>(values);
  mix_lanes<4>(values);
  UNROLL for (int i = 0; i < 8; i++) values[i] *= ROTATION_GAIN;
}

// A block takes TOKENS tokens, so that it reads the input's scales once for all of them. They wait in shared memory as
// bfloat16 until their absmax is known. Rows from `tokens` on are padding, and repeat the last token.
KERNEL(THREADS, 2) lowbit_tokens(Input input, int tokens, u8* codes, u8* group_scales, float* token_scales) {
  release_next();
  await_previous();
  bf16* const waiting = reinterpret_cast<bf16*>(shared_memory());
  const int first_token = blockIdx.x * TOKENS;
  // The peaks are compared as bits, which makes NaN the largest. It then reaches the scale, and so the products.
  u32 peaks[TOKENS] = {};
  UNROLL_BY(VALUE_COLUMN ? 1 : 2) for (int pass = 0; pass < PASSES; pass++) {
    const int column = 8 * (pass * THREADS + threadIdx.x);
    float values[TOKENS][8] = {};
    if (column < COLUMNS) {
      UNROLL for (int t = 0; t < TOKENS; t++) {
        read_activations(values[t], input, min(first_token + t, tokens - 1), column);
      }
    }
    UNROLL for (int t = 0; t < TOKENS; t++) {
      if constexpr (INTEGER) rotate(values[t]);
      if (column < PADDED_COLUMNS) store(waiting + t * PADDED_COLUMNS + column, values[t]);
      UNROLL for (int i = 0; i < 8; i++) {
        const u32 magnitude = __float_as_uint(values[t][i]) & 0x7fffffffu;
        peaks[t] = magnitude > peaks[t] ? magnitude : peaks[t];
      }
    }
  }

  UNROLL for (int t = 0; t < TOKENS; t++) {
    const int token = first_token + t;
    const float peak = first_of(to_bf16(__uint_as_float(block_max(peaks[t]))));
    const float scale = (peak < TINY ? TINY : peak) / LIMIT, reciprocal = 1.f / scale;
    if (threadIdx.x == 0) token_scales[token] = scale;
    UNROLL for (int pass = 0; pass < PASSES; pass++) {
      const int column = 8 * (pass * THREADS + threadIdx.x);
      float values[8] = {};
      if (column < PADDED_COLUMNS) load(values, waiting + t * PADDED_COLUMNS + column);
      UNROLL for (int i = 0; i < 8; i++) values[i] *= reciprocal;
      const u8 group_scale = GROUPED ? scale_group<2, 8>(values) : 0;
      if (column >= PADDED_COLUMNS) continue;
      u32 pairs[4];
      UNROLL for (int i = 0; i < 4; i++) pairs[i] = encode_pair(values[2 * i], values[2 * i + 1]);
      u8* to = codes + static_cast<u64>(token) * ROW_BYTES + column * CODE_BITS / 8;
      if constexpr (GROUPED) {
        *reinterpret_cast<u32*>(to) = pairs[0] | pairs[1] << 8 | pairs[2] << 16 | pairs[3] << 24;
        if (column % 16 == 0) group_scales[place_of_group(token, column / 16)] = group_scale;
      } else {
        *reinterpret_cast<uint2*>(to) = {__byte_perm(pairs[0], pairs[1], 0x5410),
                                         __byte_perm(pairs[2], pairs[3], 0x5410)};
      }
    }
  }
}
