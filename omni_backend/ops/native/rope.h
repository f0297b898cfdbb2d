// The norm and the rotation of one head of queries or keys.
#pragma once
#include "vectors.h"

INLINE void rotate(float *restrict low, float *restrict high, const float *cos, const float *sin, long pairs) {
  for (long i = 0; i < pairs; i++) {
    float x = low[i], y = high[i];
    low[i] = x * cos[i] - y * sin[i], high[i] = y * cos[i] + x * sin[i];
  }
}

// `norm` may be NULL.
INLINE void place_head(float *x, const float *norm, float epsilon, const float *cos, const float *sin, long pairs) {
  if (norm) {
    float factor = inverse_rms(x, CHANNELS, epsilon);
    for (long c = 0; c < CHANNELS; c++) x[c] *= factor * norm[c];
  }
  rotate(x, x + pairs, cos, sin, pairs);
}
