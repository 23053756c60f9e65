/* c[m, n] = a[m, k] · b[k, n] in fp32, or c plus that, for any strides. m is at least ROWS.
 *
 * A block of b is copied into panels that stay in the second cache, and a passes by it ROWS rows at a time. Those are
 * read where they lie, unless a is transposed.
 */
#include <omp.h>
#include <string.h>

#include "matrix.h"

#define ROWS 6
#define PANEL (WIDE * LANES)
#define HALF (PANEL / 2)
#define WIDEST 192 /* block. A narrower one is deeper. */
#define BLOCK (WIDEST * 768)
#define GATHERED 8 /* tiles of a transposed a that are copied at once: three whole cache lines of each column */

typedef struct { ALIGNED float block[BLOCK], gathered[GATHERED * ROWS * BLOCK / PANEL]; } room;
static _Thread_local room own;

/* b[depth, width] as [panels, depth, PANEL], with zeros up to the end of a half panel. */
static void pack(matrix b, long depth, long width, float *to) {
#define PLACE(l, j) (to + ((j) & -PANEL) * depth + (l) * PANEL + ((j) & (PANEL - 1)))
  long columns = width / LANES * LANES, rows = b.column == 1 ? depth : b.row == 1 ? depth / LANES * LANES : 0;
  if (b.column == 1)
    for (long l = 0; l < rows; l++)
      for (long j = 0; j < columns; j += LANES) {
        __builtin_prefetch(from(b, l + 4, j).data, 0, 2);
        AT(PLACE(l, j)) = AT(from(b, l, j).data);
      }
  else
    for (long j = 0; j < columns; j += LANES)
      for (long l = 0; l < rows; l += LANES) {
        vector x[LANES];
#pragma GCC unroll 16
        for (int i = 0; i < LANES; i++) {
          __builtin_prefetch(from(b, l, j + i + LANES).data, 0, 2);
          x[i] = AT(from(b, l, j + i).data);
        }
        transpose(x);
#pragma GCC unroll 16
        for (int i = 0; i < LANES; i++) AT(PLACE(l + i, j)) = x[i];
      }
  for (long j = 0; j < CEIL(width, HALF) * HALF; j++) /* what no whole vector covered */
    for (long l = j < columns ? rows : 0; l < depth; l++) *PLACE(l, j) = j < width ? *from(b, l, j).data : 0;
}

/* One tile of c, from its row `first` on. */
INLINE void update(matrix c, long first, long width, int add, matrix a, const float *panel, long depth, stream ahead) {
  for (long r = 0; r < ROWS && c.column == 1; r++)
    for (long j = 0; j < width; j += 16) __builtin_prefetch(from(c, r, j).data, 1, 2);
  ALIGNED float part[ROWS * PANEL];
  int whole = !first && width == PANEL && c.column == 1;
  matrix to = whole ? c : (matrix){part, PANEL, 1};
#define TILE(V) tile(ROWS, V, depth, a.data, a.row, a.column, panel, PANEL, to.data, to.row, add && whole, &ahead)
  width > HALF ? TILE(WIDE) : TILE(WIDE / 2);
  for (long j = 0; j < width && !whole; j++)
    for (long r = first; r < ROWS; r++) *from(c, r, j).data = part[r * PANEL + j] + (add ? *from(c, r, j).data : 0);
}

/* Tiles `first` to `end` of a times the block. The last of a's tiles overlaps the one before. */
static void pass(matrix c, int add, matrix a, room *in, long m, long first, long end, long depth, long width) {
#define TOP(at) MIN((at) * ROWS, m - ROWS)
  long pace = CEIL(ROWS, CEIL(width, PANEL)); /* each panel fetches some rows of the next tile */
  for (long at = first; at < end; at++) {
    long top = TOP(at), place = (at - first) % GATHERED;
    if (a.row == 1 && !place)
      for (long l = 0; l < depth; l++)
        for (long t = 0; t < MIN(GATHERED, end - at); t++)
          memcpy(in->gathered + (t * depth + l) * ROWS, from(a, TOP(at + t), l).data, sizeof(float[ROWS]));
    matrix rows = a.row == 1 ? (matrix){in->gathered + place * depth * ROWS, 1, ROWS} : from(a, top, 0);
    for (long j = 0; j < width; j += PANEL) {
      stream ahead = {from(a, top + ROWS + MIN(j / PANEL * pace, ROWS - 1), 0).data, pace};
      if (a.row == 1) ahead = (stream){from(a, top + GATHERED * ROWS, 0).data, j ? 0 : a.column};
      update(from(c, top, j), at * ROWS - top, MIN(PANEL, width - j), add, rows, in->block + j * depth, depth, ahead);
    }
  }
}

/* `t` is a, b and c. The tiles are numbered down each strip of c in turn, and each thread takes an equal run of them. */
void multiply(const matrix *t, long m, long n, long k, long add, long threads) {
  long wide = CEIL(n, CEIL(n, WIDEST) * PANEL) * PANEL, tiles = CEIL(m, ROWS), all = tiles * CEIL(n, wide);
  long deep = CEIL(k, CEIL(k, BLOCK / wide / LANES * LANES) * LANES) * LANES;
#pragma omp parallel num_threads(threads)
  {
    room *volatile in = &own; /* or GCC looks it up again for each copy */
    long share = CEIL(all, omp_get_num_threads()), begin = share * omp_get_thread_num(), end = MIN(begin + share, all);
    for (long at = begin; at < end; at += tiles - at % tiles) {
      long first = at % tiles, j = at / tiles * wide, width = MIN(wide, n - j);
      for (long l = 0; l < k; l += deep) {
        long depth = MIN(deep, k - l);
        pack(from(t[1], l, j), depth, width, in->block);
        pass(from(t[2], 0, j), add || l, from(t[0], 0, l), in, m, first, MIN(tiles, first + end - at), depth, width);
      }
    }
  }
}
