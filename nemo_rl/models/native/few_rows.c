/* out[m, n] = x[m, k] · w[n, k]ᵀ in fp32, for a few rows of x.
 *
 * BLAS libraries repack the weight for each product, which at this shape costs as much as the arithmetic. Here x is
 * the operand that is packed, and the weight is read once, where it lies. n must be at least ROWS.
 */
#include "vector.h"

#define PANEL (2 * LANES)
#define ROWS 6 /* 12 sums and 3 operands fill AVX2's registers */

/* `packed` has room for k × m floats, with m rounded up to a multiple of 32. */
void few_rows(const float *x, const float *w, float *out, float *packed, long m, long n, long k, long threads) {
  long panels = (m + PANEL - 1) / PANEL, pace = (ROWS + panels - 1) / panels;
#pragma omp parallel num_threads(threads)
  {
#pragma omp for collapse(2)
    for (long p = 0; p < panels; p++)
      for (long l = 0; l < k; l++)
        for (long i = 0; i < PANEL; i++)
          packed[(p * k + l) * PANEL + i] = p * PANEL + i < m ? x[(p * PANEL + i) * k + l] : 0;
#pragma omp for
    for (long first = 0; first < n; first += ROWS) {
      long start = first + ROWS <= n ? first : n - ROWS; /* the last tile overlaps the one before */
      const float *rows = w + start * k;
      for (long p = 0; p < panels; p++) {
        const vector *panel = (const vector *)(packed + p * k * PANEL);
        const float *next = rows + ROWS * k + p * ROWS * k / panels; /* each panel fetches a part of the next tile */
        vector sums[ROWS][2] = {0};
#pragma GCC unroll 2
        for (long l = 0; l < k; l++) {
          __builtin_prefetch(next + l * pace, 0, 2);
          vector low = panel[2 * l], high = panel[2 * l + 1];
#pragma GCC unroll 6
          for (long r = 0; r < ROWS; r++) {
            sums[r][0] += low * rows[r * k + l];
            sums[r][1] += high * rows[r * k + l];
          }
        }
        float tile[ROWS][PANEL];
#pragma GCC unroll 6
        for (long r = 0; r < ROWS; r++) {
          AT(tile[r]) = sums[r][0];
          AT(tile[r] + LANES) = sums[r][1];
        }
        for (long i = 0; i < PANEL && p * PANEL + i < m; i++)
          for (long r = first - start; r < ROWS; r++) out[(p * PANEL + i) * n + start + r] = tile[r][i];
      }
    }
  }
}
