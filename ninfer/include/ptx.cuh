// Every line of PTX, and the few definitions that only a CUDA compiler understands.
// testing/emulator/ptx_twin.h gives each a twin that runs on the CPU: change the two together.
// Everything but bulk copies and warpgroups exists from sm_80 on, or does nothing where it does not exist.

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;

#define DEV __device__ __forceinline__
#define KERNEL(...) extern "C" __global__ void __launch_bounds__(__VA_ARGS__)  // threads[, min blocks per SM]
#define UNROLL _Pragma("unroll")
#define UNROLL_BY(count) PRAGMA_(unroll count)
#define PRAGMA_(text) _Pragma(#text)

// The block's dynamic shared memory.
DEV u8* shared_memory() {
  extern __shared__ __align__(128) u8 dynamic_shared[];
  return dynamic_shared;
}

// ---- Dependent launch. Pointers must not be __restrict__: loads through those are moved across the wait.

// Lets the next kernel's blocks start as soon as there is room for them.
DEV void release_next() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// Returns when every earlier kernel has ended. Each kernel must call it, or later ones lose that guarantee.
DEV void await_previous() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// ---- Numbers. A "pair" is two bfloat16 in one word, the first in the low half. Rounding is to nearest even.

DEV u32 pack_pair(float first, float second) {
  u32 pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
  return pair;
}

// a * b + c, on both halves.
DEV u32 fma_pairs(u32 a, u32 b, u32 c) {
  u32 result;
  asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
  return result;
}

DEV float half_to_float(u16 bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

DEV u16 float_to_half(float value) {
  u16 bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return bits;
}

#if __CUDA_ARCH__ >= 890  // so it needs no twin
DEV u16 convert_to_e4m3_pair(float first, float second) {
  u16 pair;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(second), "f"(first));
  return pair;
}
#endif

// (value & mask) | bits, in one instruction.
DEV u32 and_or(u32 value, u32 mask, u32 bits) {
  u32 result;
  asm("lop3.b32 %0, %1, %2, %3, 0xea;" : "=r"(result) : "r"(value), "r"(mask), "r"(bits));
  return result;
}

// The bits of `a` where the mask is set, and those of `b` elsewhere, in one instruction.
DEV u32 choose_bits(u32 mask, u32 a, u32 b) {
  u32 result;
  asm("lop3.b32 %0, %1, %2, %3, 0xca;" : "=r"(result) : "r"(mask), "r"(a), "r"(b));
  return result;
}

// One half of a pair in both halves. As an operand of `fma_pairs` it costs no instruction.
DEV u32 twice(u32 pair, int half) {
  u16 halves[2];
  asm("mov.b32 {%0, %1}, %2;" : "=h"(halves[0]), "=h"(halves[1]) : "r"(pair));
  asm("mov.b32 %0, {%1, %1};" : "=r"(pair) : "h"(halves[half]));
  return pair;
}

// Two to the power of x, within 2 ulp. Exactly 1 at 0, and 0 at minus infinity.
DEV float fast_exp2(float x) {
  float result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

// ---- Copies from global to shared memory, 16 aligned bytes each, that run while the thread goes on.

DEV u32 shared_address(const void* pointer) { return static_cast<u32>(__cvta_generic_to_shared(pointer)); }

// Does nothing unless `wanted`. Written as an `if`, that would cost a branch.
DEV void copy_async(void* to, const void* from, bool wanted = true) {
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %2, 0; @p cp.async.cg.shared.global [%0], [%1], 16; }"
               :
               : "r"(shared_address(to)), "l"(from), "r"(static_cast<int>(wanted))
               : "memory");
}

// Writes zeros, and reads nothing, unless `valid`.
DEV void copy_async_or_zero(void* to, const void* from, bool valid) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
               :
               : "r"(shared_address(to)), "l"(from), "r"(valid ? 16 : 0)
               : "memory");
}

// Starts to bring the line at this address into L2.
DEV void prefetch(const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

// Closes this thread's current group of copies, which may be empty.
DEV void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits until at most the newest PENDING groups of this thread are unfinished.
template <int PENDING>
DEV void await_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

// ---- Bulk copies from global to shared memory, from sm_90 on. One thread starts a copy, and any may wait for it.

// Counts copies, in rounds. It lies in shared memory.
struct Arrival {
  u64 state;
};

// Each round will have this many copies. A barrier is due before another thread uses the arrival.
DEV void expect_arrivals(Arrival& arrival, int copies) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(&arrival)), "r"(copies) : "memory");
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// Both addresses and the size are multiples of 16. Warpgroups may read the result without `publish_to_warpgroups`.
DEV void copy_in_bulk(void* to, const void* from, int bytes, Arrival& arrival) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%3], %2;"
               "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
               :
               : "r"(shared_address(to)), "l"(from), "r"(bytes), "r"(shared_address(&arrival))
               : "memory");
}

// Rounds count from 0, and the one after this must not have ended.
DEV void await_arrival(Arrival& arrival, int round) {
  for (u32 ended = 0; !ended;)
    asm volatile("{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
                 : "=r"(ended)
                 : "r"(shared_address(&arrival)), "r"(round & 1)
                 : "memory");
}

// ---- Tensor cores. Lane 4g + c is "row g, column pair c" of each 8 x 8 block of bfloat16.

// Loads four 8 x 8 blocks from shared memory. Lanes 8i..8i+7 name the rows of block i.
DEV void load_blocks(u32 (&blocks)[4], const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(blocks[0]), "=r"(blocks[1]), "=r"(blocks[2]), "=r"(blocks[3])
               : "r"(shared_address(row))
               : "memory");
}

DEV void load_blocks_transposed(u32 (&blocks)[4], const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(blocks[0]), "=r"(blocks[1]), "=r"(blocks[2]), "=r"(blocks[3])
               : "r"(shared_address(row))
               : "memory");
}

// sums[16 x 8] += A[16 x 16] B[8 x 16]^T.
//   a[0..3]  rows g, g + 8, g, g + 8 of A, at columns 2c, 2c, 2c + 8, 2c + 8
//   b0, b1   row g of B, at columns 2c and 2c + 8
//   sums     (g, 2c), (g, 2c + 1), (g + 8, 2c), (g + 8, 2c + 1)
DEV void mma(float (&sums)[4], const u32* a, u32 b0, u32 b1) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

// ---- Warpgroups, on sm_90 alone: four neighbouring warps multiply together, and read B straight from shared memory.

// Due between this thread's copies into shared memory and the barrier after which a warpgroup multiplies by them.
DEV void publish_to_warpgroups() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

#define FOUR_OF_(four) "+f"(four[0]), "+f"(four[1]), "+f"(four[2]), "+f"(four[3])
#define FOUR_(n) FOUR_OF_(sums[n])
#define WGMMA_(columns, sum_operands, other_operands, ...)                                                          \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #columns "k16.f32.bf16.bf16 {" sum_operands "}, " other_operands \
               : __VA_ARGS__                                                                                        \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(descriptor), "n"(int{ADD}), "n"(int{TRANSPOSED})   \
               : "memory")
#define FIRST_8_ "%0,%1,%2,%3,%4,%5,%6,%7"
#define FIRST_16_ FIRST_8_ ",%8,%9,%10,%11,%12,%13,%14,%15"
#define FIRST_24_ FIRST_16_ ",%16,%17,%18,%19,%20,%21,%22,%23"
#define FIRST_32_ FIRST_24_ ",%24,%25,%26,%27,%28,%29,%30,%31"
#define SIXTEEN_(n) FOUR_(n), FOUR_(n + 1), FOUR_(n + 2), FOUR_(n + 3)

template <bool ADD, bool TRANSPOSED, int N>
DEV void warpgroup_step(float (&sums)[N][4], const u32 (&a)[4], u64 descriptor) {
  static_assert(N <= 4 || N == 6 || (N >= 8 && N <= 10));
  if constexpr (N == 1) WGMMA_(8, "%0,%1,%2,%3", "{%4,%5,%6,%7}, %8, %9, 1, 1, %10;", FOUR_(0));
  if constexpr (N == 2) WGMMA_(16, FIRST_8_, "{%8,%9,%10,%11}, %12, %13, 1, 1, %14;", FOUR_(0), FOUR_(1));
  if constexpr (N == 3)
    WGMMA_(24, FIRST_8_ ",%8,%9,%10,%11", "{%12,%13,%14,%15}, %16, %17, 1, 1, %18;", FOUR_(0), FOUR_(1), FOUR_(2));
  if constexpr (N == 4) WGMMA_(32, FIRST_16_, "{%16,%17,%18,%19}, %20, %21, 1, 1, %22;", SIXTEEN_(0));
  if constexpr (N == 6)
    WGMMA_(48, FIRST_24_, "{%24,%25,%26,%27}, %28, %29, 1, 1, %30;", SIXTEEN_(0), FOUR_(4), FOUR_(5));
  if constexpr (N == 8) WGMMA_(64, FIRST_32_, "{%32,%33,%34,%35}, %36, %37, 1, 1, %38;", SIXTEEN_(0), SIXTEEN_(4));
  if constexpr (N == 9)
    WGMMA_(72, FIRST_32_ ",%32,%33,%34,%35", "{%36,%37,%38,%39}, %40, %41, 1, 1, %42;", SIXTEEN_(0), SIXTEEN_(4),
           FOUR_(8));
  if constexpr (N == 10)
    WGMMA_(80, FIRST_32_ ",%32,%33,%34,%35,%36,%37,%38,%39", "{%40,%41,%42,%43}, %44, %45, 1, 1, %46;", SIXTEEN_(0),
           SIXTEEN_(4), FOUR_(8), FOUR_(9));
}

// Keeps the compiler from moving uses of the sums in among the asynchronous instructions.
template <int N>
DEV void pin_sums(float (&sums)[N][4]) {
  UNROLL for (int n = 0; n < N; n++) asm volatile("" : FOUR_(n)::"memory");
}

// Two ways for a matrix to lie in shared memory. Its rows run along the sum, or if TRANSPOSED, across it. Each gives
// the descriptor of 16 terms of the sum, which counts in 16 bytes: the address from bit 0, and strides from 16 and
// from 32.

// 8 x 8 blocks of 128 bytes, ALONG bytes apart in the direction of the sum and ACROSS in the other.
template <int ALONG, int ACROSS>
struct InBlocks {
  template <bool TRANSPOSED>
  static DEV u64 descriptor(const void* matrix, int step) {
    return u64{ACROSS / 16} << 32 |
           (ALONG / 16 << 16) + (shared_address(matrix) & 0x3ffff) / 16 + 2 * step * (ALONG / 16);
  }
};

// Squares of 64 rows by 128 bytes, from a multiple of 1024 on. In row r, the 16 bytes of chunk c are in place c ^ r
// % 8.
struct Swizzled {
  template <bool TRANSPOSED>
  static DEV u64 descriptor(const void* matrix, int step) {
    const int offset = TRANSPOSED ? 2048 * step : step / 4 * 8192 + step % 4 * 32;
    return (u64{1} << 62 | u64{1024 / 16} << 32) |
           (1024 / 16 << 16) + (shared_address(matrix) & 0x3ffff) / 16 + offset / 16;
  }
};

// Starts, for each warp, sums[16 x 8N] = A[16 x 16 STEPS] B, or with ADD, +=. `sums[n]` and `a[k]` are as in `mma`.
// Until `warpgroup_finish`, the sums may not be touched, nor the operands changed.
template <bool ADD, bool TRANSPOSED, typename Layout, int N, int STEPS>
DEV void warpgroup_start(float (&sums)[N][4], const u32 (&a)[STEPS][4], const void* b) {
  if constexpr (ADD) pin_sums(sums);
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
  warpgroup_step<ADD, TRANSPOSED>(sums, a[0], Layout::template descriptor<TRANSPOSED>(b, 0));
  UNROLL for (int step = 1; step < STEPS; step++) {
    warpgroup_step<true, TRANSPOSED>(sums, a[step], Layout::template descriptor<TRANSPOSED>(b, step));
  }
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

// The same with ADD and TRANSPOSED, for four Swizzled squares of B that follow one another, and the sums of each.
template <int STEPS>
DEV void warpgroup_start_wide(float (&sums)[4][8][4], const u32 (&a)[STEPS][4], const void* b) {
#define HALF_(s, n) FOUR_OF_(sums[s][n]), FOUR_OF_(sums[s][n + 1]), FOUR_OF_(sums[s][n + 2]), FOUR_OF_(sums[s][n + 3])
  constexpr u64 TO_NEXT_SQUARE = (8192 - 1024) / 16 << 16;  // makes the descriptor's first stride that of the squares
  UNROLL for (int square = 0; square < 4; square++) pin_sums(sums[square]);
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
  UNROLL for (int step = 0; step < STEPS; step++) {
    asm volatile("wgmma.mma_async.sync.aligned.m64n256k16.f32.bf16.bf16 {"
                 "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15,%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,"
                 "%27,%28,%29,%30,%31,%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47,%48,%49,%50,%51,"
                 "%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63,%64,%65,%66,%67,%68,%69,%70,%71,%72,%73,%74,%75,%76,"
                 "%77,%78,%79,%80,%81,%82,%83,%84,%85,%86,%87,%88,%89,%90,%91,%92,%93,%94,%95,%96,%97,%98,%99,%100,"
                 "%101,%102,%103,%104,%105,%106,%107,%108,%109,%110,%111,%112,%113,%114,%115,%116,%117,%118,%119,%120,"
                 "%121,%122,%123,%124,%125,%126,%127}, {%128,%129,%130,%131}, %132, 1, 1, 1, 1;"
                 : HALF_(0, 0), HALF_(0, 4), HALF_(1, 0), HALF_(1, 4), HALF_(2, 0), HALF_(2, 4), HALF_(3, 0),
                   HALF_(3, 4)
                 : "r"(a[step][0]), "r"(a[step][1]), "r"(a[step][2]), "r"(a[step][3]),
                   "l"(Swizzled::descriptor<true>(b, step) + TO_NEXT_SQUARE)
                 : "memory");
  }
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

// Adds a product to sums that have just been started. A has 64 rows and lies in shared memory as B does, not
// TRANSPOSED.
template <typename Layout, int STEPS, int N>
DEV void warpgroup_add_from_shared(float (&sums)[N][4], const void* a, const void* b) {
  static_assert(N == 8);
  UNROLL for (int step = 0; step < STEPS; step++) {
    asm volatile(
        "wgmma.mma_async.sync.aligned.m64n64k16.f32.bf16.bf16 {%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,"
        "%15,%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31}, %32, %33, 1, 1, 1, 0, 0;"
        : FOUR_(0), FOUR_(1), FOUR_(2), FOUR_(3), FOUR_(4), FOUR_(5), FOUR_(6), FOUR_(7)
        : "l"(Layout::template descriptor<false>(a, step)), "l"(Layout::template descriptor<false>(b, step))
        : "memory");
  }
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

// Waits for every product that has been started, and hands over these sums.
template <int N>
DEV void warpgroup_finish(float (&sums)[N][4]) {
  asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
  pin_sums(sums);
}
