// Fused residual add and RMSNorm on the CPU. norm/op.py describes the op.
typedef struct {
  float* stream;  // [tokens, features]
  Count features, started;
  const float* update;
  Count update_pitch;
  const float* gain;
  double epsilon;
  float* normed;
  Count normed_pitch;
  float* copy;  // gets the stream before the norm; may be NULL
  Count copy_pitch;
} Addition;

// A task is a token.
KERNEL add_and_norm(const Addition* a, Count first, Count end) {
  const Count features = a->features;
  for (Count token = first; token < end; token++) {
    float* restrict stream = a->stream + token * features;
    const float* update = a->update + token * a->update_pitch;
    if (a->started) {
      for (Count i = 0; i < features; i++) stream[i] += update[i];
    } else {
      memcpy(stream, update, features * sizeof(float));
    }
    normalise(a->normed + token * a->normed_pitch, stream, a->gain, features, a->epsilon);
    if (a->copy) memcpy(a->copy + token * a->copy_pitch, stream, features * sizeof(float));
  }
}
