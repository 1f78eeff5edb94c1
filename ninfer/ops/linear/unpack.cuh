// Dequantises slices of a packed matrix. Layout.constants in weights/cuda_matrix.py sets the constants.

// Calls use(i, first, second) with the two weights of each pair that this lane holds of one slice of one tile.
template <typename Use>
DEV void decode_weights(const u8* matrix, int tile, int slice_index, Use use) {
  Segments::each([&](auto segment) {
    using Weights = decltype(segment);
    const int local = tile - Weights::FIRST_TILE;
    if (local < 0 || local >= Weights::TILES) return;
    const auto slice = Weights::Format::decode(Weights::record(matrix, slice_index / 2, local), slice_index % 2);
    UNROLL for (int i = 0; i < 16; i++) {
      const float scale = slice.scale_of_pair(i) * Weights::row_scale(matrix, local * TILE_ROWS + row_of_pair(i));
      use(i, first_of(slice.pairs[i]) * scale, second_of(slice.pairs[i]) * scale);
    }
  });
}
