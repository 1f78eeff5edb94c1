// The tile table, through which the CPU's kernels find the rows of a weight matrix.
enum { TILE_ROWS = 16 };

// A tile is up to 16 rows, which lie wherever the file or the loader put them. It must match TILE in cpu_matrix.py.
typedef struct {
  u8* planes[MAX_PLANES];
  int32_t pitches[MAX_PLANES];
  int32_t first_row, rows;  // in the whole matrix
} Tile;

// Rows beyond the tile's last repeat that one.
INLINE Row row_of(const Tile* tile, Count index) {
  Row row;
  UNROLL for (int plane = 0; plane < MAX_PLANES; plane++) {
    row.planes[plane] = tile->planes[plane] + MIN(index, tile->rows - 1) * tile->pitches[plane];
  }
  return row;
}

INLINE Count blocks_in(Count columns) { return (columns + BLOCK_COLUMNS - 1) / BLOCK_COLUMNS; }
