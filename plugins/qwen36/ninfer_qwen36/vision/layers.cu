// The vision tower's per-patch ops: pixel normalisation, position embeddings, LayerNorm, and bias with GELU. RowOps in
// layers.py sets the constants.
#include "patches.cuh"

constexpr int PATCH_PIXELS = 256, PATCH_VALUES = 3 * 2 * PATCH_PIXELS;

// Normalises pixels from [3 colours][frames][PATCH_PIXELS] to the same shape with two frames. Each block has one patch.
KERNEL(PATCH_VALUES / 8) normalise(const u8* pixels, int frames, const float* colours, bf16* out) {
  release_next();
  await_previous();
  const int first = 8 * threadIdx.x, colour = first / (2 * PATCH_PIXELS), frame = first / PATCH_PIXELS % frames;
  const u8* from = pixels + ((blockIdx.x * 3 + colour) * frames + frame) * PATCH_PIXELS + first % PATCH_PIXELS;
  const u64 bytes = *reinterpret_cast<const u64*>(from);
  float values[8];
  UNROLL for (int i = 0; i < 8; i++) {
    values[i] = fmaf(static_cast<u8>(bytes >> 8 * i), colours[2 * colour], colours[2 * colour + 1]);
  }
  store(out + blockIdx.x * PATCH_VALUES + first, values);
}

// Linear interpolation along one axis, with align_corners: the two cells of the table around a place, and the fraction
// of each.
struct Taps {
  int cells[2];
  float fractions[2];

  DEV Taps(int place, int length) {
    cells[0] = place * (GRID_SIDE - 1) / (length - 1);
    cells[1] = min(cells[0] + 1, GRID_SIDE - 1);
    fractions[1] = static_cast<float>(place * (GRID_SIDE - 1) % (length - 1)) / (length - 1);
    fractions[0] = 1.f - fractions[1];
  }
};

// Starts a patch's row of the residual stream with its position embedding, interpolated bilinearly from
// [GRID_SIDE][GRID_SIDE][HIDDEN]. Each block has one patch of a slab.
KERNEL(128) place(const bf16* table, int first_patch, int height, int width, float* stream) {
  release_next();
  await_previous();
  const Place at(first_patch + blockIdx.x, height, width);
  const Taps down(at.row, height), across(at.column, width);
  for (int feature = 4 * threadIdx.x; feature < HIDDEN; feature += 4 * blockDim.x) {
    float sums[4] = {}, cell[4];
    UNROLL for (int tap = 0; tap < 4; tap++) {
      load(cell, table + (down.cells[tap / 2] * GRID_SIDE + across.cells[tap % 2]) * HIDDEN + feature);
      UNROLL for (int i = 0; i < 4; i++) {
        sums[i] = fmaf(cell[i], down.fractions[tap / 2] * across.fractions[tap % 2], sums[i]);
      }
    }
    store(stream + blockIdx.x * HIDDEN + feature, sums);
  }
}

// Fused residual add and LayerNorm. Each warp has one patch, and the number of patches is a multiple of 4. Each lane
// has four features in each pass.
KERNEL(128) add_and_norm(float* stream, const bf16* update, const float* update_bias, const float* gain,
                         const float* bias, bf16* out) {
  release_next();
  await_previous();
  constexpr int PASSES = (HIDDEN + 127) / 128;
  const int row = (blockIdx.x * 4 + warp_index()) * HIDDEN;
  auto each_pass = [](auto visit) {
    UNROLL for (int pass = 0; pass < PASSES; pass++) {
      if (const int feature = 128 * pass + 4 * lane_index(); HIDDEN % 128 == 0 || feature < HIDDEN)
        visit(pass, feature);
    }
  };
  float values[PASSES][4], sum = 0.f, squares = 0.f;
  each_pass([&](int pass, int feature) {
    float added[4], offsets[4];
    load(values[pass], stream + row + feature);
    load(added, update + row + feature);
    load(offsets, update_bias + feature);
    UNROLL for (int i = 0; i < 4; i++) sum += values[pass][i] += added[i] + offsets[i];
  });
  const float mean = warp_sum(sum) * (1.f / HIDDEN);
  each_pass([&](int pass, int feature) {
    store(stream + row + feature, values[pass]);
    UNROLL for (int i = 0; i < 4; i++) values[pass][i] -= mean;
    squares += dot(values[pass], values[pass]);
  });
  const float scale = rsqrtf(warp_sum(squares) * (1.f / HIDDEN) + EPSILON);
  each_pass([&](int pass, int feature) {
    float gains[4], offsets[4];
    load(gains, gain + feature);
    load(offsets, bias + feature);
    UNROLL for (int i = 0; i < 4; i++) values[pass][i] = fmaf(values[pass][i] * scale, gains[i], offsets[i]);
    store(out + row + feature, values[pass]);
  });
}

enum Activation { PLAIN, GELU, APPROXIMATE_GELU };

DEV float exact_gelu(float x) { return x * fmaf(0.5f, erff(x * 0.70710678f), 0.5f); }

// GELU's tanh approximation, `x (1 + tanh(sqrt(2 / pi) (x + 0.044715 x^3))) / 2`. The tanh is computed as a sigmoid in
// base 2.
DEV float approximate_gelu(float x) {
  constexpr float LINEAR = -2 * 0.79788456f * LOG2_E, CUBIC = 0.044715f * LINEAR;
  return __fdividef(x, 1.f + fast_exp2(x * fmaf(x * x, CUBIC, LINEAR)));
}

// Adds the bias and applies the activation. A block has 32 rows of 256 columns. `out` may be `product` itself.
KERNEL(256) finish(const bf16* product, int pitch, const float* bias, int rows, int columns, int activation,
                   bf16* out) {
  release_next();
  await_previous();
  constexpr int ROWS = 4;  // of a warp, whose loads are all in flight together
  const int first_row = (blockIdx.y * 8 + warp_index()) * ROWS, column = blockIdx.x * 256 + 8 * lane_index();
  if (column >= columns) return;
  float offsets[8], values[ROWS][8] = {};
  load(offsets, bias + column);
  UNROLL for (int r = 0; r < ROWS; r++) {
    if (first_row + r < rows) load(values[r], product + (first_row + r) * pitch + column);
  }
  auto apply = [&](auto function) {
    UNROLL for (int r = 0; r < ROWS; r++) {
      UNROLL for (int i = 0; i < 8; i++) values[r][i] = function(values[r][i] + offsets[i]);
      if (first_row + r < rows) store(out + (first_row + r) * columns + column, values[r]);
    }
  };
  if (activation == APPROXIMATE_GELU) apply([](float x) { return approximate_gelu(x); });
  else if (activation == GELU) apply([](float x) { return exact_gelu(x); });
  else apply([](float x) { return x; });
}
