// The bookkeeping of speculative decoding, done on the device so that a round needs no host synchronisation. Each block
// has one sequence. verify/op.py explains each kernel, and has its reference implementation.

struct Report {  // must match REPORT in verify/op.py
  int verified, emitted, frozen, failed, drafted;
  float confidence;
  int tokens[MAX_WIDTH], drafts[MAX_WIDTH];
};

KERNEL(32) begin_round(const int* members, const Slot* slots, int width, Span* spans) {
  await_previous();
  if (threadIdx.x) return;
  const int member = members[blockIdx.x];
  const Slot& slot = slots[max(member, 0)];
  const int count = min(width, min(slot.filled, slot.limit - 1) - slot.length);
  spans[blockIdx.x] = {max(member, 0), slot.length, member >= 0 && !slot.frozen ? count : 0, slot.pending};
}

// Verifies the drafts in parallel. Thread i decides the token after the span's i-th as if all drafts before it were
// accepted, and the first thread that rejects or stops ends the span.
KERNEL(MAX_WIDTH) accept(const int* sampled, Span* spans, int width, Slot* slots, int* history, int max_context,
                         int* counts, int vocabulary_rows, Report* reports) {
  release_next();
  await_previous();
  const Span span = spans[blockIdx.x];
  Report& report = reports[blockIdx.x];
  if (span.count == 0) {
    report.verified = report.emitted = report.frozen = report.failed = report.drafted = 0;
    report.confidence = 0.f;
    return;
  }
  Slot& slot = slots[span.slot];
  history += span.slot * max_context;
  const int index = threadIdx.x, position = span.start + index + 1;
  int token = 0;
  bool failed = false, freezes = false, agreed = false;
  if (index < span.count) {
    const bool decided = position < slot.known, drafted = index + 1 < span.count;
    token = sampled[blockIdx.x * width + index];
    failed = token < 0 && !decided;
    if (decided || (drafted && keyed_uniform(slot.seed, position, 0x7fffffff) < slot.forced_acceptance))
      token = history[position];
    agreed = drafted && token == history[position];
    freezes = failed || position + 1 >= slot.limit;
    UNROLL for (int i = 0; i < MAX_STOP_TOKENS; i++) freezes |= !decided && token == slot.stop_tokens[i];
  }
  const int last = MAX_WIDTH - block_max(freezes || !agreed ? MAX_WIDTH - index : 0);
  if (index > last) return;
  if (!failed) {
    history[position] = report.tokens[index] = token;
    atomicAdd(&counts[span.slot * vocabulary_rows + token], 1);
  }
  if (index < last) return;
  const int emitted = failed ? last : last + 1;
  slot.pending = spans[blockIdx.x].count = report.emitted = emitted;
  slot.length = span.start + emitted;
  slot.known = slot.filled = max(slot.known, slot.length + 1);
  slot.frozen = report.frozen = freezes;
  slot.confidence = report.confidence = 0.f;
  report.verified = span.count;
  report.failed = failed;
  report.drafted = 0;
}

KERNEL(MAX_WIDTH) end_round(const Span* spans, const Slot* slots, const int* history, int max_context,
                            Report* reports) {
  await_previous();
  const Span span = spans[blockIdx.x];
  if (span.count == 0) return;
  const Slot& slot = slots[span.slot];
  const int first = slot.length + 1, drafted = min(slot.filled - first, MAX_WIDTH - 1);
  Report& report = reports[blockIdx.x];
  if (threadIdx.x == 0) {
    report.drafted = drafted;
    report.confidence = slot.confidence;
  }
  if (static_cast<int>(threadIdx.x) < drafted)
    report.drafts[threadIdx.x] = history[span.slot * max_context + first + threadIdx.x];
}

KERNEL(32) draft_spans(const Span* consumed, const Slot* slots, int offset, int width, Span* ahead) {
  release_next();
  await_previous();
  if (threadIdx.x) return;
  const Span span = consumed[blockIdx.x];
  const Slot& slot = slots[span.slot];
  const int start = slot.length + offset;
  ahead[blockIdx.x] = {span.slot, start, span.count && !slot.frozen ? max(0, min(slot.limit - 1 - start, width)) : 0,
                       0};
}

// Gathers the row of each sequence's last live token. A row is `chunks` times 16 bytes.
KERNEL(256) last_rows(const Span* spans, int width, const uint4* rows, int chunks, uint4* out) {
  release_next();
  await_previous();
  const int row = blockIdx.x * width + max(spans[blockIdx.x].count - 1, 0);
  for (int chunk = threadIdx.x; chunk < chunks; chunk += blockDim.x)
    out[blockIdx.x * chunks + chunk] = rows[row * chunks + chunk];
}

KERNEL(32) offer_drafts(const int* tokens, const Span* spans, int width, int shift, Slot* slots, int* history,
                        int max_context) {
  release_next();
  await_previous();
  if (threadIdx.x) return;
  const Span span = spans[blockIdx.x];
  for (int index = 0; index < span.count; index++) {
    const int token = max(tokens[blockIdx.x * width + index], 0);  // a failed drafter only costs speed
    offer_draft(slots[span.slot], history + span.slot * max_context, span.start + index + shift, token);
  }
}
