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
