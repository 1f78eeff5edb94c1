// Updates the dynamic draft vocabulary: each token that a sequence has gained, and that the draft head lacks, takes the
// oldest place of the ring. It runs as one block. recent.py has the reference implementation.
#include "recent.cuh"

constexpr int THREADS = 256;
// A new request's whole history is swept, so each thread has several positions' loads in flight.
constexpr int IN_FLIGHT = 8, SWEEP = IN_FLIGHT * THREADS;

KERNEL(THREADS) take_in(const Span* spans, int sequences, const Slot* slots, const int* history, int max_context,
                        int* seen, int* listed, Ring* ring, const int* columns, int* ids) {
  __shared__ int fresh[PLACES + SWEEP], found;  // the last sweep may find more than there are places
  if (threadIdx.x == 0) found = 0;
  release_next();
  await_previous();
  __syncthreads();
  const int first = (ring->first + ring->fresh) % PLACES;
  int count = 0;
  for (int sequence = 0; sequence < sequences; sequence++) {
    const Span span = spans[sequence];
    if (span.count == 0) continue;
    const int start = seen[span.slot], known = slots[span.slot].known;
    for (int end = known; end > start && count < PLACES; end -= SWEEP) {
      int tokens[IN_FLIGHT];
      bool unlisted[IN_FLIGHT];
      UNROLL for (int i = 0; i < IN_FLIGHT; i++) {
        const int position = end - 1 - i * THREADS - static_cast<int>(threadIdx.x);
        tokens[i] = position >= start ? history[span.slot * max_context + position] : -1;
      }
      UNROLL for (int i = 0; i < IN_FLIGHT; i++) {
        unlisted[i] = tokens[i] >= 0 && tokens[i] < VOCABULARY_ROWS && !listed[tokens[i]];
      }
      UNROLL for (int i = 0; i < IN_FLIGHT; i++) {
        // Of the threads that meet one token, only the first sees a count of 0.
        if (unlisted[i] && !atomicAdd(listed + tokens[i], 1)) fresh[atomicAdd(&found, 1)] = tokens[i];
        __syncthreads();  // which keeps the latest tokens first
      }
      count = found;
      __syncthreads();
    }
    __syncthreads();
    if (threadIdx.x == 0) seen[span.slot] = known;
  }
  __syncthreads();
  for (int index = threadIdx.x; index < count; index += THREADS) {
    if (index < PLACES) {
      int& id = ids[columns[(first + index) % PLACES]];
      listed[id] = 0;
      id = fresh[index];
    } else {
      listed[fresh[index]] = 0;
    }
  }
  count = min(count, PLACES);
  if (threadIdx.x == 0) *ring = {first, count, min(PLACES, ring->used + count)};
}
