// The recurrent state of one value head, held in a block's registers, and the records that advance it.
#include "gdn.cuh"

constexpr int THREADS = 512;

struct Record {  // one token's rank-1 update of the state; must match RECORD in gdn/op.py
  alignas(16) float key[HEAD];
  float delta[HEAD], decay;
};

// A thread's part of the state is two value rows. Of each row it has four runs of four key columns, 32 columns apart.
struct StatePart {
  float values[2][4][4];

  static DEV int first_row() { return threadIdx.x / 8 * 2; }
  static DEV int column(int run) { return 32 * run + threadIdx.x % 8 * 4; }

  // The delta rule's state update. Verifying and folding both come through here, so the state has the same bits however
  // the tokens were grouped into rounds.
  DEV void update(const float* key, const float (&delta)[2], float decay) {
    UNROLL for (int run = 0; run < 4; run++) {
      float k[4];
      load(k, key + column(run));
      UNROLL for (int row = 0; row < 2; row++) {
        UNROLL for (int i = 0; i < 4; i++) values[row][run][i] = fmaf(delta[row], k[i], values[row][run][i] * decay);
      }
    }
  }

  // Multiplies the thread's two rows by a vector.
  DEV void multiply(float (&out)[2], const float* vector) const {
    float sums[2][2] = {};
    UNROLL for (int run = 0; run < 4; run++) {
      float v[4];
      load(v, vector + column(run));
      UNROLL for (int row = 0; row < 2; row++) {
        UNROLL for (int i = 0; i < 4; i++) sums[row][run % 2] = fmaf(values[row][run][i], v[i], sums[row][run % 2]);
      }
    }
    UNROLL for (int row = 0; row < 2; row++) out[row] = warp_sum<8>(sums[row][0] + sums[row][1]);
  }

  template <typename Visit>
  DEV void each_run(Visit visit) {
    UNROLL for (int row = 0; row < 2; row++) {
      UNROLL for (int run = 0; run < 4; run++) visit(values[row][run], (first_row() + row) * HEAD + column(run));
    }
  }
};
