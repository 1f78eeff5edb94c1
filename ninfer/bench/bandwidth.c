// Measures the CPU's memory bandwidth. The kernel only reads, from several streams at once, since that is the fastest
// way for a core.
enum { STREAMS = 4, PREFETCH_BYTES = 512 };

typedef struct {
  const u8* data;
  Count task_bytes;  // a multiple of STREAMS cache lines
  uint32_t* sink;    // [tasks], so that the reads cannot be left out
} Reading;

KERNEL read_all(const Reading* a, Count first, Count end) {
  const Count stream_bytes = (end - first) * a->task_bytes / STREAMS;
  Words seen = {0};
  for (Count at = 0; at < stream_bytes; at += CACHE_LINE) {
    UNROLL for (int stream = 0; stream < STREAMS; stream++) {
      const u8* line = a->data + first * a->task_bytes + stream * stream_bytes + at;
      prefetch(line + PREFETCH_BYTES, CACHE_LINE);
      seen ^= load_words(line) ^ load_words(line + sizeof(Words));
    }
  }
  for (int lane = 0; lane < LANES; lane++) a->sink[first] ^= seen[lane];
}
