// The CUDA fragment for an unquantised KV cache. A row is bfloat16, which attention copies straight to the tensor
// cores.
struct Rows {
  static constexpr int CODE_BYTES = 2 * HEAD_DIM, SCALE_BYTES = 0, PER_LANE = HEAD_DIM / 32;
  static constexpr bool PLAIN = true;

  static DEV void rotate(float (&)[PER_LANE]) {}

  static DEV void encode(u8* codes, u8*, const float (&row)[PER_LANE]) {
    store(reinterpret_cast<bf16*>(codes) + lane_index() * PER_LANE, row);
  }
};
