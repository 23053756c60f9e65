/* Llama's norm, gate and rotation, each in one pass over memory. Tensors are contiguous, and LANES divides a width. */
#include <math.h>

#include "vector.h"

INLINE vector sigmoid(vector x) {
  integers below = x < 0;
  vector small = exponential(where(below, x, -x));
  return where(below, small, ALL(1.f)) / (1 + small);
}

void gated(const float *gate, const float *up, float *out, long size, long threads) {
#pragma omp parallel for num_threads(threads)
  for (long i = 0; i < size; i += LANES) AT(out + i) = AT(gate + i) * sigmoid(AT(gate + i)) * AT(up + i);
}

void gated_backward(const float *grad, const float *gate, const float *up, float *of_gate, float *of_up, long size,
                    long threads) {
#pragma omp parallel for num_threads(threads)
  for (long i = 0; i < size; i += LANES) {
    vector x = AT(gate + i), open = sigmoid(x), passed = AT(grad + i) * open;
    AT(of_gate + i) = passed * AT(up + i) * (1 + x * (1 - open));
    AT(of_up + i) = passed * x;
  }
}

INLINE float inverse_rms(const float *x, long width, float epsilon) {
  vector squares = {0};
  for (long i = 0; i < width; i += LANES) squares += AT(x + i) * AT(x + i);
  return 1 / sqrtf(total(squares) / width + epsilon);
}

void norm(const float *xs, const float *weight, float *out, long rows, long width, double epsilon, long threads) {
#pragma omp parallel for num_threads(threads)
  for (long row = 0; row < rows; row++) {
    const float *x = xs + row * width, scale = inverse_rms(x, width, epsilon);
    for (long i = 0; i < width; i += LANES) AT(out + row * width + i) = AT(x + i) * scale * AT(weight + i);
  }
}

/* `of_weight` is zeros, and gets a row for each `span` rows of x, so that no sum is long or shared between threads. */
void norm_backward(const float *grads, const float *xs, const float *weight, float *of_x, float *of_weight, long span,
                   long rows, long width, double epsilon, long threads) {
#pragma omp parallel for num_threads(threads) schedule(static, span)
  for (long row = 0; row < rows; row++) {
    const float *x = xs + row * width, *grad = grads + row * width, scale = inverse_rms(x, width, epsilon);
    vector sum = {0};
    for (long i = 0; i < width; i += LANES) {
      vector along = AT(grad + i) * (AT(x + i) * scale);
      AT(of_weight + row / span * width + i) += along;
      sum += along * AT(weight + i);
    }
    float inward = total(sum) / width * scale;
    for (long i = 0; i < width; i += LANES)
      AT(of_x + row * width + i) = (AT(grad + i) * AT(weight + i) - AT(x + i) * inward) * scale;
  }
}

/* x and out are [tokens, heads, 2 half]; the cosines and sines are [tokens, 2 half]. */
void rotate(const float *x, const float *cosines, const float *sines, float *out, long tokens, long heads, long half,
            long threads) {
#pragma omp parallel for num_threads(threads)
  for (long token = 0; token < tokens; token++)
    for (long head = 0; head < heads; head++)
      for (long i = 0; i < half; i += LANES) {
        long at = (token * heads + head) * 2 * half + i, angle = token * 2 * half + i;
        vector first = AT(x + at), second = AT(x + at + half);
        AT(out + at) = first * AT(cosines + angle) - second * AT(sines + angle);
        AT(out + at + half) = second * AT(cosines + angle + half) + first * AT(sines + angle + half);
      }
}
