// Folds a sequence's pending records into its Gated DeltaNet state, as its next round would have. Each block has one
// value head.
#include "gdn_state.cuh"

KERNEL(THREADS, 2) fold_records(const Span* spans, const Record* records, float* state) {
  release_next();
  await_previous();
  const Span span = spans[0];
  if (span.pending == 0) return;
  const int head = blockIdx.x;
  state += static_cast<u64>(span.slot * VALUE_HEADS + head) * HEAD * HEAD;
  StatePart mine;
  mine.each_run([&](float (&run)[4], int at) { load(run, state + at); });
  for (int position = span.start - span.pending; position < span.start; position++) {
    const Record& record = records[(span.slot * RECORD_RING + position % RECORD_RING) * VALUE_HEADS + head];
    const float delta[2] = {record.delta[StatePart::first_row()], record.delta[StatePart::first_row() + 1]};
    mine.update(record.key, delta, record.decay);
  }
  mine.each_run([&](float (&run)[4], int at) { store(state + at, run); });
}
