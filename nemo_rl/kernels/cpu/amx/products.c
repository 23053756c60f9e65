/* c[m, n] = a[m, k] · b[k, n] to fp32's accuracy, or c plus that, on Intel's AMX. Each matrix has a stride of 1.
 *
 * AMX multiplies bf16 numbers and adds in fp32. An fp32 number is the exact sum of three bf16 terms: high, middle and
 * low. Of the nine products of two numbers' terms, the three smallest are within fp32's rounding, so six are computed.
 *
 * A block of b is split into terms that stay in the second cache, and a passes by it in panels of SIDE rows. The
 * vector units split the next panel while AMX multiplies this one.
 */
#include <immintrin.h>
#include <omp.h>
#include <pthread.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "../matrix.h"

#define SIDE 32         /* of a square, which is two of AMX's tiles */
#define DEEPEST 15      /* squares along k in a block */
#define BLOCK 192       /* squares in a block, which take 1.2 MB of the 2 MB second cache */
#define AHEAD 2         /* squares from the one that is split to the one that is prefetched */
#define WORTH_HELPING 4 /* panels that a strip must have left, since a helper splits the block again */
#define HUGE_PAGE (2 << 20)
#define UNROLLED _Pragma("GCC unroll 16")

enum { HIGH, MIDDLE, LOW };
typedef unsigned words __attribute__((vector_size(64)));
/* [term, tile, row]. A word holds the terms at l and l + 16 along k. Those run across a's tiles and down b's. */
typedef struct { words terms[3][2][16]; } square;
/* `exact` says that a square has high terms only, as weights from a bf16 file do. */
typedef struct { square a[2][DEEPEST], b[BLOCK]; char a_exact[2][DEEPEST], b_exact[BLOCK]; } workspace;
_Static_assert(sizeof(workspace) <= HUGE_PAGE, "one huge page maps evenly onto the second cache");

static pthread_key_t workspaces;

/* Asks Linux for the use of AMX's registers, once for the process. It returns 0 on success. */
int start(void) {
  const long request_permission = 0x1023, tile_data = 18;
  return syscall(SYS_arch_prctl, request_permission, tile_data) || pthread_key_create(&workspaces, free);
}

static workspace *own_workspace(void) {
  workspace *own = pthread_getspecific(workspaces);
  if (!own && (own = aligned_alloc(HUGE_PAGE, HUGE_PAGE))) {
    madvise(own, HUGE_PAGE, MADV_HUGEPAGE);
    pthread_setspecific(workspaces, own);
  }
  return own;
}

INLINE long claim(long *unclaimed) { return __atomic_fetch_add(unclaimed, SIDE, __ATOMIC_RELAXED); }
INLINE matrix transposed(matrix x) { return (matrix){x.data, x.column, x.row}; }
INLINE __mmask16 first_lanes(long count) { return count >= 16 ? 0xffff : count > 0 ? (1 << count) - 1 : 0; }
INLINE vector nearest_bf16(vector x) { return (vector)(((words)x + 0x8000) & 0xffff0000); }
INLINE words paired(vector first, vector second) { return (words)first >> 16 | ((words)second & 0xffff0000); }

/* 16 × 16 of x as a vector for each row, with zeros beyond its `rows` and `columns`. */
INLINE void load(matrix x, long rows, long columns, vector to[16]) {
  int across = x.column == 1;
  long stride = across ? x.row : x.column, count = across ? rows : columns;
  __mmask16 lanes = first_lanes(across ? columns : rows);
  UNROLLED for (int i = 0; i < 16; i++) to[i] = _mm512_maskz_loadu_ps(i < count ? lanes : 0, x.data + i * stride);
  if (!across) transpose(to);
}

/* Splits a square of a[rows, depth], or of bᵀ, and returns whether it is exact. Inf and NaN leave a NaN as a term. */
INLINE int split_square(matrix x, long rows, long depth, int of_b, square *to) {
  words rest = {0};
  for (int tile = 0; tile < 2; tile++) {
    vector halves[2][16];
    for (int half = 0; half < 2; half++) {
      matrix part = from(x, 16 * tile, 16 * half);
      long down = rows - 16 * tile, along = depth - 16 * half;
      load(of_b ? transposed(part) : part, of_b ? along : down, of_b ? down : along, halves[half]);
    }
    UNROLLED for (int i = 0; i < 16; i++) {
      vector first = halves[0][i], second = halves[1][i];
      UNROLLED for (int term = HIGH; term < LOW; term++) {
        vector of_first = nearest_bf16(first), of_second = nearest_bf16(second);
        to->terms[term][tile][i] = paired(of_first, of_second);
        first -= of_first, second -= of_second;
        if (term == HIGH) rest |= (words)first | (words)second;
      }
      to->terms[LOW][tile][i] = paired(first, second);
    }
  }
  return !_mm512_test_epi32_mask((__m512i)rest, (__m512i)rest);
}

/* A whole square needs no masks, so it gets code of its own. */
static int split(const matrix *x, long rows, long depth, int of_b, square *to) {
  if (rows < SIDE || depth < SIDE) return split_square(*x, rows, depth, of_b, to);
  return of_b ? split_square(*x, SIDE, SIDE, 1, to) : split_square(*x, SIDE, SIDE, 0, to);
}

/* Prefetches some of a square's 32 runs of adjacent numbers. */
INLINE void fetch(matrix x, long first, long end) {
  for (long i = first; i < MIN(end, SIDE); i++) {
    const float *run = x.data + i * (x.column == 1 ? x.row : x.column);
    __builtin_prefetch(run, 0, 2), __builtin_prefetch(run + 16, 0, 2);
  }
}

/* Registers 0 to 3 hold the sums, 4 and 5 a term of a, and 6 and 7 a term of b. GCC 12's intrinsics do not tell the
 * compiler that they read memory, so these are in assembly. */
#define LOAD(r, rows) __asm__ volatile("tileloadd (%0,%1,1), %%tmm" #r ::"r"(rows), "r"(64L) : "memory")
#define STORE(r, rows) __asm__ volatile("tilestored %%tmm" #r ", (%0,%1,1)" ::"r"(rows), "r"(64L) : "memory")
#define ZERO(r) __asm__ volatile("tilezero %%tmm" #r ::)
#define DOT(c, a, b) __asm__ volatile("tdpbf16ps %%tmm" #b ", %%tmm" #a ", %%tmm" #c ::)

INLINE void with_term_of_a(const square *a, int term) {
  LOAD(4, a->terms[term][0]); DOT(0, 4, 6); DOT(1, 4, 7);
  LOAD(5, a->terms[term][1]); DOT(2, 5, 6); DOT(3, 5, 7);
}

INLINE void with_term_of_b(const square *b, int term) {
  LOAD(6, b->terms[term][0]); DOT(0, 4, 6); DOT(2, 5, 6);
  LOAD(7, b->terms[term][1]); DOT(1, 4, 7); DOT(3, 5, 7);
}

/* Adds a · b to the sums. Each product keeps one operand of the last, and those of all-zero terms are left out. */
INLINE void accumulate(const square *a, int a_exact, const square *b, int b_exact) {
  int first = a_exact ? HIGH : LOW;
  LOAD(6, b->terms[HIGH][0]); LOAD(4, a->terms[first][0]); DOT(0, 4, 6);
  LOAD(7, b->terms[HIGH][1]); DOT(1, 4, 7);
  LOAD(5, a->terms[first][1]); DOT(2, 5, 6); DOT(3, 5, 7);
  if (!a_exact) {
    with_term_of_a(a, MIDDLE);
    if (!b_exact) with_term_of_b(b, MIDDLE);
    with_term_of_a(a, HIGH);
  }
  if (!b_exact) {
    with_term_of_b(b, a_exact ? MIDDLE : LOW);
    with_term_of_b(b, a_exact ? LOW : HIGH);
  }
}

/* Writes the sums to c[rows, columns], or adds them to it. */
static void write_sums(matrix c, long rows, long columns, int add) {
  ALIGNED vector sums[2][2][16];
  STORE(0, sums[0][0]); STORE(1, sums[0][1]); STORE(2, sums[1][0]); STORE(3, sums[1][1]);
  int across = c.column == 1;
  for (long i = 0; i < MIN(rows, SIDE); i += 16)
    for (long j = 0; j < MIN(columns, SIDE); j += 16) {
      vector *tile = sums[i / 16][j / 16];
      if (!across) transpose(tile);
      __mmask16 lanes = first_lanes(across ? columns - j : rows - i);
      for (long r = 0; r < MIN(16, across ? rows - i : columns - j); r++) {
        float *to = from(c, i, j).data + r * (across ? c.row : c.column);
        _mm512_mask_storeu_ps(to, lanes, tile[r] + _mm512_maskz_loadu_ps(add ? lanes : 0, to));
      }
    }
}

/* Splits b[depth, width] into the workspace. Its squares are read in the order in which they lie in memory. */
static void split_block(matrix b, long depth, long width, workspace *in) {
  long steps = CEIL(depth, SIDE), across = CEIL(width, SIDE);
  for (long at = 0; at < across * steps; at++) {
    long j = b.column == 1 ? at % across : at / steps, s = b.column == 1 ? at / across : at % steps;
    matrix part = transposed(from(b, s * SIDE, j * SIDE));
    in->b_exact[j * steps + s] = split(&part, width - j * SIDE, depth - s * SIDE, 1, &in->b[j * steps + s]);
  }
}

/* c[m, width] = a[m, depth] · the workspace's block, or c plus that, for the panels that this thread claims.
 * `unclaimed` is the first row that no thread has taken, and `i` is the first row of a panel that this one has. */
static void pass(matrix a, matrix c, long m, long width, long depth, int add, long i, long *unclaimed, workspace *in) {
  long steps = CEIL(depth, SIDE), across = CEIL(width, SIDE), a_pace = CEIL(SIDE, across), c_pace = CEIL(SIDE, steps);
  for (long s = 0; s < steps; s++) {
    matrix part = from(a, i, s * SIDE);
    in->a_exact[0][s] = split(&part, m - i, depth - s * SIDE, 0, &in->a[0][s]);
  }
  for (long now = 0, next; i < m; i = next, now ^= 1) {
    next = claim(unclaimed);
    /* One square of the next panel is split after every `across` products. The panel after that is a guess. */
#define SQUARE(s) ((s) < steps ? from(a, next, (s) * SIDE) : from(a, 2 * next - i, ((s) - steps) * SIDE))
    long done = 0, waited = 0;
    matrix ahead = SQUARE(AHEAD);
    for (long j = 0; j < across; j++) {
      ZERO(0); ZERO(1); ZERO(2); ZERO(3);
      for (long s = 0; s < steps; s++) {
        fetch(ahead, waited * a_pace, (waited + 1) * a_pace);
        fetch(from(c, i, j * SIDE), s * c_pace, (s + 1) * c_pace);
        accumulate(&in->a[now][s], in->a_exact[now][s], &in->b[j * steps + s], in->b_exact[j * steps + s]);
        if (++waited < across || next >= m) continue;
        matrix part = SQUARE(done);
        in->a_exact[!now][done] = split(&part, m - next, depth - done * SIDE, 0, &in->a[!now][done]);
        waited = 0, done++, ahead = SQUARE(done + AHEAD);
      }
      write_sums(from(c, i, j * SIDE), m - i, width - j * SIDE, add);
    }
  }
}

/* `t` is a, b and c. It returns 0, or 1 if a thread had no memory to work in.
 *
 * AMX is four times slower while a core's other hardware thread is busy, so panels go to whichever thread is free. Each
 * thread starts on a strip of c of its own, and then helps with the others. No sum's order depends on who adds it.
 */
int multiply_on_amx(const matrix *t, long m, long n, long k, long add, long threads) {
  static const struct { char palette, unused[15]; short bytes[16]; char rows[16]; } shapes = {
      .palette = 1, .bytes = {[0 ... 7] = 64}, .rows = {[0 ... 7] = 16}};
  long steps = CEIL(k, CEIL(k, DEEPEST * SIDE) * SIDE), deep = steps * SIDE;
  long wide = CEIL(n, CEIL(n, BLOCK / steps * SIDE) * SIDE) * SIDE, strips = CEIL(n, wide), unclaimed[strips];
  int failed = 0;
#pragma omp parallel num_threads(threads) reduction(| : failed)
  {
    workspace *in = own_workspace();
    failed = !in;
    __asm__ volatile("ldtilecfg %0" ::"m"(shapes));
    for (long l = 0; l < k; l += deep) {
#pragma omp single
      for (long strip = 0; strip < strips; strip++) unclaimed[strip] = 0;
      for (long turn = 0; in && turn < strips; turn++) {
        long strip = (strips * omp_get_thread_num() / omp_get_num_threads() + turn) % strips, j = strip * wide;
        long taken = __atomic_load_n(&unclaimed[strip], __ATOMIC_RELAXED), width = MIN(wide, n - j);
        if (taken && m - taken < WORTH_HELPING * SIDE) continue;
        long first = claim(&unclaimed[strip]), depth = MIN(deep, k - l);
        if (first >= m) continue;
        split_block(from(t[1], l, j), depth, width, in);
        pass(from(t[0], 0, l), from(t[2], 0, j), m, width, depth, add || l, first, &unclaimed[strip], in);
      }
#pragma omp barrier
    }
    __asm__ volatile("tilerelease");
  }
  return failed;
}
