// N-gram drafting (prompt lookup). Each block has one sequence, and its threads try every position. CopyDrafter in
// drafter.py has the reference implementation.

constexpr int END = -1;

// Returns this thread's best match, as one integer that orders by length, then by `preferred`, then by position.
DEV u64 best_match(const int* source, int count, const int* latest, int most, bool preferred) {
  u64 best = 0;
  UNROLL_BY(4) for (int end = 1 + threadIdx.x; end < count; end += blockDim.x) {
    if (source[end - 1] != latest[0] || source[end] == END) continue;
    int length = 1;
    while (length < min(most, end) && source[end - 1 - length] == latest[length]) length++;
    const u64 match = static_cast<u64>(2 * length + preferred) << 32 | end;
    best = match > best ? match : best;
  }
  return best;
}

KERNEL(1024) copy_drafts(const Span* spans, Slot* slots, int* history, int max_context, const int* listings,
                         int min_match, int drafts) {
  __shared__ int latest[MAX_MATCH];  // the history backwards
  release_next();
  await_previous();
  const Span span = spans[blockIdx.x];
  Slot& slot = slots[span.slot];
  if (span.count == 0 || slot.frozen) return;
  history += span.slot * max_context;
  listings += span.slot * (1 + max_context);
  const int known = slot.known, most = min(MAX_MATCH, known), listed = *listings++;
  if (threadIdx.x < most) latest[threadIdx.x] = history[known - 1 - threadIdx.x];
  __syncthreads();

  const u64 in_history = best_match(history, known, latest, most, true);
  const u64 in_listings = best_match(listings, listed, latest, most, false);
  const u64 match = block_max(in_history > in_listings ? in_history : in_listings);
  if (match >> 33 < min_match) return;

  // Thread i has draft i. A copy from the history may run into itself, and then repeats.
  const int end = static_cast<u32>(match), index = threadIdx.x;
  int token = END;
  if (index < drafts && known + index < slot.limit)
    token = match >> 32 & 1 ? history[end + index % (known - end)] : end + index < listed ? listings[end + index] : END;
  const int count = drafts - block_max(token == END ? max(drafts - index, 0) : 0);
  if (index < count) history[known + index] = token;
  if (index == 0) {
    slot.filled = known + count;
    slot.confidence = static_cast<float>(match >> 33) / MAX_MATCH;
  }
}
