/* A matrix of fp32 with any strides, for the kernels that multiply. */
#include "vector.h"

#define CEIL(a, b) (((a) + (b) - 1) / (b))

typedef struct { float *data; long row, column; } matrix; /* and its strides */

INLINE matrix from(matrix x, long row, long column) { return x.data += row * x.row + column * x.column, x; }

#ifdef __clang__ /* which lacks this built-in */
INLINE vector shuffle(vector x, vector y, integers picks) {
  vector mixed;
  for (int i = 0; i < LANES; i++) mixed[i] = picks[i] < LANES ? x[picks[i]] : y[picks[i] - LANES];
  return mixed;
}
#else
#define shuffle __builtin_shuffle
#endif

INLINE void transpose(vector x[LANES]) {
  integers low, high;
#pragma GCC unroll 16
  for (int i = 0; i < LANES; i++) low[i] = i / 2 + i % 2 * LANES, high[i] = low[i] + LANES / 2;
#pragma GCC unroll 4
  for (int round = 1; round < LANES; round *= 2) {
    vector y[LANES];
#pragma GCC unroll 16
    for (int i = 0; i < LANES; i++) y[i] = shuffle(x[i / 2], x[i / 2 + LANES / 2], i % 2 ? high : low);
#pragma GCC unroll 16
    for (int i = 0; i < LANES; i++) x[i] = y[i];
  }
}
