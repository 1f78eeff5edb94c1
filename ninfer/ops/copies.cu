// A batched memcpy, in which each block copies one piece. copies.py cuts the pieces to size.

struct Piece {
  char* target;
  const char* source;
  long long bytes;
};

constexpr int THREADS = 256, LOADS_IN_FLIGHT = 4;

KERNEL(THREADS) copy_pieces(const Piece* pieces) {
  await_previous();
  const Piece piece = pieces[blockIdx.x];
  const bool aligned = ((unsigned long long)piece.target | (unsigned long long)piece.source) % 16 == 0;
  const int bytes = piece.bytes, vectors = aligned ? bytes / 16 : 0;
  for (int first = threadIdx.x; first < vectors; first += THREADS * LOADS_IN_FLIGHT) {
    uint4 loaded[LOADS_IN_FLIGHT];
    UNROLL for (int i = 0; i < LOADS_IN_FLIGHT; i++) {
      if (first + i * THREADS < vectors) loaded[i] = ((const uint4*)piece.source)[first + i * THREADS];
    }
    UNROLL for (int i = 0; i < LOADS_IN_FLIGHT; i++) {
      if (first + i * THREADS < vectors) ((uint4*)piece.target)[first + i * THREADS] = loaded[i];
    }
  }
  for (int byte = 16 * vectors + threadIdx.x; byte < bytes; byte += THREADS) piece.target[byte] = piece.source[byte];
}
