/* GCC's vectors of fp32, as wide as the CPU's. */
#ifndef LANES
#ifdef __AVX512F__
#define LANES 16
#else
#define LANES 8
#endif
#endif

typedef float vector __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef int integers __attribute__((vector_size(4 * LANES)));

#define AT(pointer) (*(vector *)(pointer))
#define ALL(number) ((number) - (vector){0})
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define ALIGNED __attribute__((aligned(64)))
#define INLINE static inline __attribute__((always_inline))

INLINE vector where(integers mask, vector yes, vector no) {
  return (vector)((mask & (integers)yes) | (~mask & (integers)no));
}

INLINE float total(vector x) {
  float sum = 0;
  for (int i = 0; i < LANES; i++) sum += x[i];
  return sum;
}

/* exp(x) = 2^n exp(r), with |r| <= ln(2) / 2, for x below 88. Under 1e-20 it is 0, since denormals are slow. */
INLINE vector exponential(vector x) {
  const float rounder = 3 << 22; /* a sum with it has the nearest integer in its low bits */
  vector shifted = x * 1.44269504f + rounder, n = shifted - rounder;
  vector r = x - n * 0.693145752f - n * 1.42860682e-6f;
  vector high = ((r * (1.f / 5040) + 1.f / 720) * r + 1.f / 120) * r + 1.f / 24;
  vector series = (((high * r + 1.f / 6) * r + 0.5f) * r + 1) * r + 1;
  return where(x < -46, ALL(0.f), series * (vector)(((integers)shifted + 127) << 23));
}

#define WIDE (LANES / 4) /* six rows of this many sums, with their operands, fill the registers */

typedef struct { const float *next; long pace; } stream; /* memory to fetch meanwhile, `pace` floats at each step */

/* c[rows, vectors] = a[rows, inner] · b[inner, vectors], or with `add`, c plus that. At most 6 rows and WIDE vectors. */
INLINE void tile(int rows, int vectors, long inner, const float *a, long a_row, long a_step, const float *b,
                 long b_step, float *c, long c_row, int add, stream *ahead) {
  vector sums[6][WIDE] = {0};
  for (long l = 0; l < inner; l++, a += a_step, b += b_step) {
    if (ahead) __builtin_prefetch(ahead->next + l * ahead->pace, 0, 2);
#pragma GCC unroll 6
    for (int r = 0; r < rows; r++)
#pragma GCC unroll 4
      for (int v = 0; v < vectors; v++) sums[r][v] += AT(b + v * LANES) * a[r * a_row];
  }
#pragma GCC unroll 6
  for (int r = 0; r < rows; r++)
#pragma GCC unroll 4
    for (int v = 0; v < vectors; v++) {
      float *to = c + r * c_row + v * LANES;
      if (add) sums[r][v] += AT(to);
      AT(to) = sums[r][v];
    }
}
