// Split-K partial sums [token][SPLITS][COLUMNS]. The op that consumes a matmul's result reduces them here, in a fixed
// order, so no reduction kernel runs. This is the device's side of Projection in ops/projection.py.
template <typename T, int SPLITS, int COLUMNS>
struct Projection {
  const T* data;

  // Reads N consecutive columns. `column` must be a multiple of N.
  template <int N>
  DEV void read(float (&values)[N], int token, int column) const {
    const T* from = data + static_cast<u64>(token) * (SPLITS * COLUMNS) + column;
    load(values, from);
    UNROLL for (int split = 1; split < SPLITS; split++) {
      float part[N];
      load(part, from + split * COLUMNS);
      UNROLL for (int i = 0; i < N; i++) values[i] += part[i];
    }
  }

  DEV float at(int token, int column) const {
    float value[1];
    read(value, token, column);
    return value[0];
  }
};

// The result of an 8 or 4-bit matmul (W8A8 or W4A4), which its consumer scales as it reads. The first SCALED columns
// are sums of bare codes, as bf16 or int. Their scales lie in front of the sums, and the tokens' scales lie in front of
// those, backwards. Later columns are floats of the same size.
template <typename T, int SCALED, int COLUMNS>
struct ScaledProjection {
  const T* sums;

  template <int N>
  DEV void read(float (&values)[N], int token, int column) const {
    const T* from = sums + static_cast<u64>(token) * COLUMNS + column;
    if constexpr (sizeof(T) == 2) load(values, from);
    else load(values, reinterpret_cast<const float*>(from));
    // There is no branch here, so the scales are fetched together with the sums.
    const bool scaled = SCALED == COLUMNS || column < SCALED;
    const float* scales = reinterpret_cast<const float*>(sums) - SCALED;
    const float of_token = scales[-1 - token];
    float of_columns[N];
    load(of_columns, scales + (scaled ? column : 0));
    UNROLL for (int i = 0; i < N; i++) {
      const float sum = sizeof(T) == 2 ? values[i] : static_cast<float>(static_cast<int>(__float_as_uint(values[i])));
      values[i] = scaled ? sum * (of_token * of_columns[i]) : values[i];
    }
  }

  DEV float at(int token, int column) const {
    float value[1];
    read(value, token, column);
    return value[0];
  }
};
