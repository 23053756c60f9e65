/* Flash attention in fp32, over a list of blocks of a row or over a list of tiles of a paged cache.
 *
 * A column is one query head of one token. The columns of a KV head are taken a panel at a time, and vectors run
 * across them. So keys and values are read where they lie, and a softmax needs no sum within a vector. A panel belongs
 * to the same task in every block, so tasks never wait for each other. LANES divides the head size.
 */
#include <math.h>

#include "vector.h"

#define PANEL (4 * LANES)
#define KEYS 48 /* with their scores, this many stay in the first cache */
#define HIDDEN -1e30f

typedef struct { float *data; long row, head, token; } view; /* a [rows, heads, tokens, size] tensor and its strides */
typedef struct { long query, query_end, row, key, key_end, causal; } block;
typedef struct { view query, key, value, output, lse, grad, of_query, of_key, of_value; } views;
typedef struct { int query, count, row, key, key_end, part; } paged_tile;
/* Its columns see the keys from `first` to `last` of `keys`. With `pages`, a row of the keys' view is a page of `page`
 * keys, and the panel's first key is the one at `start` in those pages. */
typedef struct {
  long count, vectors, keys, head[PANEL], token[PANEL], page, start;
  float first[PANEL], last[PANEL], latest_first, earliest_last;
  const int *pages;
} panel;

/* c[rows, vectors] = a[rows, inner] · b[inner, vectors], or with `add`, c plus that. */
INLINE void multiply(long rows, long vectors, long inner, const float *a, long a_row, long a_step, const float *b,
                     long b_step, float *c, long c_row, int add) {
#define ROWS(R, V)              \
  for (; r + R <= rows; r += R) \
    tile(R, V, inner, a + r * a_row, a_row, a_step, b + v * LANES, b_step, c + r * c_row + v * LANES, c_row, add, 0);
#define VECTORS(V) \
  for (long r = 0; v + V <= vectors; v += V, r = 0) { ROWS(6, V) ROWS(4, V) ROWS(3, V) ROWS(2, V) ROWS(1, V) }
  long v = 0;
  VECTORS(WIDE)
  if (WIDE > 2) VECTORS(2)
  VECTORS(1)
}

INLINE float *column(const view *of, const panel *p, long c) {
  return of->data + p->head[c] * of->head + p->token[c] * of->token;
}

/* The panel's columns of a tensor, as [size, PANEL]. */
static void pack(const view *of, const panel *p, long size, float factor, float *to) {
  for (long c = 0; c < p->vectors * LANES; c += LANES) {
    const float *from[LANES];
    for (long lane = 0; lane < LANES; lane++) from[lane] = column(of, p, c + lane);
    for (long i = 0; i < size; i++) {
      vector across;
#pragma GCC unroll 16
      for (long lane = 0; lane < LANES; lane++) across[lane] = from[lane][i];
      AT(to + i * PANEL + c) = across * factor;
    }
  }
}

/* How many of up to `count` keys, from the panel's key `at` on, lie evenly spaced from `*offset` on. */
INLINE long run(const view *of, const panel *p, long at, long count, long *offset) {
  if (!p->pages) return *offset = at * of->token, count;
  long place = (p->start + at) % p->page;
  *offset = p->pages[(p->start + at) / p->page] * of->row + place * of->token;
  return MIN(count, p->page - place);
}

/* The [count, PANEL] scores of the panel's keys from `first` on. */
static void score(const view *key, const float *keys, const panel *p, long first, long count, long size,
                  const float *queries, float *scores) {
  for (long j = 0, n, offset; j < count; j += n) {
    n = run(key, p, first + j, count - j, &offset);
    multiply(n, p->vectors, size, keys + offset, key->token, 1, queries, PANEL, scores + j * PANEL, PANEL, 0);
  }
  for (long j = 0; j < count; j++) {
    float at = first + j, *s = scores + j * PANEL;
    if (at < p->latest_first || at > p->earliest_last)
      for (long c = 0; c < p->vectors * LANES; c += LANES)
        AT(s + c) = where((AT(p->last + c) < at) | (AT(p->first + c) > at), ALL(HIDDEN), AT(s + c));
  }
}

/* Merges the attention to these keys into the output and its log-sum-exp. */
static void forward(const views *t, const panel *p, const float *keys, const float *values, long size, float scale) {
  ALIGNED float queries[size * PANEL], output[size * PANEL], scores[KEYS * PANEL], most[PANEL], sum[PANEL];
  pack(&t->query, p, size, scale, queries);
  for (long c = 0; c < p->count; c++)
    for (long i = 0; i < size; i += LANES) AT(output + c * size + i) = AT(column(&t->output, p, c) + i);
  pack(&t->lse, p, 1, 1, most);
  for (long c = 0; c < PANEL; c++) sum[c] = 1;
  for (long first = 0; first < p->keys; first += KEYS) {
    long count = MIN(KEYS, p->keys - first), step = t->value.token;
    score(&t->key, keys, p, first, count, size, queries, scores);
    for (long c = 0; c < p->vectors * LANES; c += LANES) {
      vector top = AT(most + c), added = {0};
      for (float *s = scores + c; s < scores + count * PANEL; s += PANEL) top = where(AT(s) > top, AT(s), top);
      for (float *s = scores + c; s < scores + count * PANEL; s += PANEL) added += AT(s) = exponential(AT(s) - top);
      vector shrink = exponential(AT(most + c) - top);
      AT(most + c) = top, AT(sum + c) = AT(sum + c) * shrink + added;
      for (long lane = 0; lane < LANES && c + lane < p->count; lane++)
        for (long i = 0; i < size; i += LANES) AT(output + (c + lane) * size + i) *= shrink[lane];
    }
    for (long j = 0, n, offset; j < count; j += n) {
      n = run(&t->value, p, first + j, count - j, &offset);
      multiply(p->count, size / LANES, n, scores + j * PANEL, 1, PANEL, values + offset, step, output, size, 1);
    }
  }
  for (long c = 0; c < p->count; c++) {
    float *to = column(&t->output, p, c), share = 1 / sum[c];
    for (long i = 0; i < size; i += LANES) AT(to + i) = AT(output + c * size + i) * share;
    *column(&t->lse, p, c) = most[c] + logf(sum[c]);
  }
}

/* Adds these keys' share of the gradients. */
static void backward(const views *t, const panel *p, const float *keys, const float *values, float *of_keys,
                     float *of_values, long size, float scale) {
  ALIGNED float queries[size * PANEL], grads[size * PANEL], query_rows[PANEL * size], grad_rows[PANEL * size];
  ALIGNED float of_queries[size * PANEL], probs[KEYS * PANEL], slopes[KEYS * PANEL], lse[PANEL], mean[PANEL] = {0};
  pack(&t->query, p, size, scale, queries);
  pack(&t->grad, p, size, 1, grads);
  pack(&t->lse, p, 1, 1, lse);
  for (long c = 0; c < p->count; c++) {
    vector sum = {0};
    for (long i = 0; i < size; i += LANES) {
      AT(query_rows + c * size + i) = AT(column(&t->query, p, c) + i);
      sum += (AT(grad_rows + c * size + i) = AT(column(&t->grad, p, c) + i)) * AT(column(&t->output, p, c) + i);
    }
    mean[c] = total(sum);
  }
  for (long first = 0; first < p->keys; first += KEYS) {
    long count = MIN(KEYS, p->keys - first), k = t->key.token, v = t->value.token;
    long of_k = t->of_key.token, of_v = t->of_value.token;
    score(&t->key, keys, p, first, count, size, queries, probs);
    multiply(count, p->vectors, size, values + first * v, v, 1, grads, PANEL, slopes, PANEL, 0);
    for (long c = 0; c < p->vectors * LANES; c += LANES)
      for (long at = c; at < count * PANEL; at += PANEL) {
        AT(probs + at) = exponential(AT(probs + at) - AT(lse + c));
        AT(slopes + at) = AT(probs + at) * (AT(slopes + at) - AT(mean + c)) * scale;
      }
    multiply(p->count, size / LANES, count, slopes, 1, PANEL, keys + first * k, k, of_queries, size, first > 0);
    multiply(count, size / LANES, p->count, slopes, PANEL, 1, query_rows, size, of_keys + first * of_k, of_k, 1);
    multiply(count, size / LANES, p->count, probs, PANEL, 1, grad_rows, size, of_values + first * of_v, of_v, 1);
  }
  for (long c = 0; c < p->count; c++) {
    float *to = column(&t->of_query, p, c);
    for (long i = 0; i < size; i += LANES) AT(to + i) += AT(of_queries + c * size + i);
  }
}

/* The columns of the panel `number` that belong to the queries from `query` to `query_end`. */
static panel columns(long number, long query, long query_end, long head, long group) {
  long first = number * PANEL > query * group ? number * PANEL : query * group;
  panel p = {.count = MIN((number + 1) * PANEL, query_end * group) - first};
  p.vectors = (p.count + LANES - 1) / LANES;
  for (long c = 0; c < p.vectors * LANES; c++) { /* the last column fills up its vector */
    long at = first + MIN(c, p.count - 1);
    p.head[c] = head * group + at % group, p.token[c] = at / group;
  }
  return p;
}

/* The forward pass, or with `t->grad` the backward one, in which each of `parts` adds to its own row of the keys' and
 * values' gradients. No block is empty. */
void attend(const views *t, const block *blocks, long count, long kv_heads, long group, long size, double scale,
            long parts, long threads) {
#pragma omp parallel for num_threads(threads) schedule(dynamic)
  for (long task = 0; task < kv_heads * parts; task++)
    for (const block *b = blocks; b < blocks + count; b++)
      for (long number = b->query * group / PANEL; number * PANEL < b->query_end * group; number++) {
        long head = task / parts, part = task % parts;
        if (number % parts != part) continue;
        panel p = columns(number, b->query, b->query_end, head, group);
        for (long c = 0; c < p.vectors * LANES; c++) {
          p.keys = b->causal ? p.token[c] - b->query + 1 : b->key_end - b->key;
          p.last[c] = p.keys - 1;
        }
        p.earliest_last = p.last[0];
#define FIRST(x, ROW) (t->x.data + ROW * t->x.row + head * t->x.head + b->key * t->x.token)
        const float *keys = FIRST(key, b->row), *values = FIRST(value, b->row);
        if (t->grad.data) backward(t, &p, keys, values, FIRST(of_key, part), FIRST(of_value, part), size, scale);
        else forward(t, &p, keys, values, size, scale);
      }
}

/* The forward pass over tiles of a paged cache. Each token sees its keys from `first_key` to before `end_key`. */
void attend_pages(const views *t, const paged_tile *tiles, const int *count, const int *page_table, long width,
                  long page, const int *first_key, const int *end_key, long kv_heads, long group, long size,
                  double scale, long parts, long threads) {
#pragma omp parallel for num_threads(threads) schedule(dynamic)
  for (long task = 0; task < kv_heads * parts; task++)
    for (const paged_tile *b = tiles; b < tiles + *count; b++)
      for (long number = b->query * group / PANEL; number * PANEL < (b->query + b->count) * group; number++) {
        long head = task / parts, start = b->key_end, end = b->key;
        if (number % parts != task % parts) continue;
        panel p = columns(number, b->query, b->query + b->count, head, group);
        for (long c = 0; c < p.count; c++)
          start = MIN(start, first_key[p.token[c]]), end = end > end_key[p.token[c]] ? end : end_key[p.token[c]];
        p.start = start > b->key ? start : b->key, p.keys = MIN(end, b->key_end) - p.start;
        if (p.keys <= 0) continue;
        p.pages = page_table + b->row * width, p.page = page, p.earliest_last = p.keys;
        for (long c = 0; c < p.vectors * LANES; c++) {
          p.first[c] = first_key[p.token[c]] - p.start, p.last[c] = end_key[p.token[c]] - 1 - p.start;
          p.latest_first = fmaxf(p.latest_first, p.first[c]), p.earliest_last = fminf(p.earliest_last, p.last[c]);
        }
        forward(t, &p, t->key.data + head * t->key.head, t->value.data + head * t->value.head, size, scale);
      }
}
