// The C fragment for an unquantised KV cache. Rows are bfloat16, rounded to nearest even.
INLINE void OWN(rotate)(float row[HEAD_DIM]) { (void)row; }

INLINE void OWN(encode)(u8* to, const float row[HEAD_DIM]) {
  for (int i = 0; i < HEAD_DIM; i++) {
    uint32_t bits;
    memcpy(&bits, row + i, sizeof bits);
    const uint16_t rounded = row[i] != row[i] ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    memcpy(to + 2 * i, &rounded, sizeof rounded);
  }
}

INLINE Floats OWN(decode)(const u8* row, int vector) { return (Floats)(widen_shorts(row + 16 * vector) << 16); }
