// The scripted drafter of replay.py. Each block serves one sequence.
KERNEL(32) read_script(const Span* spans, int width, const int* scripts, int max_context, int* out) {
  await_previous();
  const Span span = spans[blockIdx.x];
  if (lane_index() < span.count)
    out[blockIdx.x * width + lane_index()] = scripts[span.slot * max_context + span.start + lane_index()];
}
