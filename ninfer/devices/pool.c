// The thread pool that runs the CPU's kernels. The caller of `run_calls` is one of its threads.
//
// A call ends when its tasks are done, and not at a barrier of all threads. So a thread that the system has descheduled
// holds up only the tasks that it has claimed.
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <unistd.h>

// Idle threads spin before they sleep. A round makes some hundreds of calls with microseconds between them, which is
// less than waking a thread takes.
enum { SPINS_BEFORE_YIELDING = 256, SPINS_BEFORE_SLEEPING = 4096 };

typedef struct {
  void (*kernel)(const void* arguments, Count first, Count end);
  Count tasks, argument_count;
  Count arguments[];
} Call;

typedef struct {
  _Alignas(CACHE_LINE) _Atomic Count unclaimed;
  const Call* call;  // valid for a thread that holds some of its tasks
  _Alignas(CACHE_LINE) _Atomic Count unfinished;
  _Alignas(CACHE_LINE) atomic_int sleepers;
  atomic_bool closing;
  int threads, started;
  pid_t owner;  // a forked child has none of the workers, and must keep off the lock and the condition
  pthread_mutex_t lock;
  pthread_cond_t wake;
  pthread_t* workers;
} Pool;

static void wait_briefly(Count spins) {
  if (spins >= SPINS_BEFORE_YIELDING) sched_yield();
#if defined(__x86_64__)
  __builtin_ia32_pause();
#endif
}

// Subnormal floats are flushed to zero (FTZ and DAZ). A decaying recurrent state is full of them, and each takes some
// processors a hundred cycles.
#ifdef __AVX2__
static unsigned flush_subnormals(void) {
  const unsigned before = _mm_getcsr();
  _mm_setcsr(before | _MM_FLUSH_ZERO_ON | _MM_DENORMALS_ZERO_ON);
  return before;
}
static void restore_subnormals(unsigned before) { _mm_setcsr(before); }
#else
static unsigned flush_subnormals(void) { return 0; }
static void restore_subnormals(unsigned before) { (void)before; }
#endif

// Guided self-scheduling: a thread claims long runs of tasks at first, which read memory in order, and short ones at
// the end, so that all finish together.
static void work(Pool* pool) {
  for (Count left = pool->unclaimed; left > 0;) {
    const Count count = MAX(1, left / (2 * pool->threads));
    if (!atomic_compare_exchange_weak(&pool->unclaimed, &left, left - count)) continue;
    const Call* call = pool->call;
    call->kernel(call->arguments, call->tasks - left, call->tasks - left + count);
    pool->unfinished -= count;
    left = pool->unclaimed;
  }
}

static void* serve(void* argument) {
  Pool* pool = argument;
  flush_subnormals();
  while (!pool->closing) {
    for (Count spins = 0; !pool->unclaimed && spins < SPINS_BEFORE_SLEEPING; spins++) wait_briefly(spins);
    if (!pool->unclaimed) {
      pthread_mutex_lock(&pool->lock);
      pool->sleepers++;
      if (!pool->unclaimed && !pool->closing) pthread_cond_wait(&pool->wake, &pool->lock);
      pool->sleepers--;
      pthread_mutex_unlock(&pool->lock);
    }
    work(pool);
  }
  return NULL;
}

static void wake_all(Pool* pool) {
  pthread_mutex_lock(&pool->lock);
  pthread_cond_broadcast(&pool->wake);
  pthread_mutex_unlock(&pool->lock);
}

// Returns NULL if there is no memory. If the system refuses a thread, the others do its work.
__attribute__((visibility("default"))) Pool* open_pool(int threads) {
  Pool* pool = aligned_alloc(CACHE_LINE, sizeof(Pool));
  if (!pool) return NULL;
  *pool = (Pool){.threads = threads, .owner = getpid(), .workers = calloc(threads, sizeof(pthread_t))};
  pthread_mutex_init(&pool->lock, NULL);
  pthread_cond_init(&pool->wake, NULL);
  sigset_t all, before;  // signals are for the interpreter's threads
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  while (pool->workers && pool->started < threads - 1 &&
         !pthread_create(&pool->workers[pool->started], NULL, serve, pool))
    pool->started++;
  pthread_sigmask(SIG_SETMASK, &before, NULL);
  return pool;
}

KERNEL close_pool(Pool* pool) {
  if (pool->owner != getpid()) return;
  pool->closing = 1;
  wake_all(pool);
  for (int i = 0; i < pool->started; i++) pthread_join(pool->workers[i], NULL);
  free(pool->workers);
  free(pool);
}

// Runs the Calls that lie one after another in `calls`, each to its end before the next.
KERNEL run_calls(Pool* pool, const u8* calls, Count bytes) {
  const unsigned before = flush_subnormals();
  const int alone = !pool->started || pool->owner != getpid();
  for (const u8* next = calls; next < calls + bytes;) {
    const Call* call = (const Call*)next;
    next = (const u8*)(call->arguments + call->argument_count);
    if (call->tasks == 1 || alone) {
      call->kernel(call->arguments, 0, call->tasks);
      continue;
    }
    pool->call = call;
    pool->unfinished = call->tasks;
    pool->unclaimed = call->tasks;
    if (pool->sleepers) wake_all(pool);
    work(pool);
    for (Count spins = 0; pool->unfinished; spins++) wait_briefly(spins);
  }
  restore_subnormals(before);
}
