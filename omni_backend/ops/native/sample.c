// Draws each request's token, as ops/sampling.py defines it and by the method of ops/kernels/sample.py.
#include <math.h>
#include <omp.h>

#include "vectors.h"

struct settings {
  float temperature, top_p, min_p;
};

INLINE uvec mixed(uvec bits) {
  bits = (bits ^ bits >> 16) * 0x7FEB352Du;
  bits = (bits ^ bits >> 15) * 0x5BD1E995u;
  return bits ^ bits >> 16;
}

INLINE int any(ivec mask) { return sum_lanes(pick(mask, splat(1), splat(0))) > 0; }

// Among the tokens that weigh more than `beaten`. A waiting time is never below its uniform number, so few need a log.
static long race(const float *weights, long size, float min_p, float beaten, const uint32_t *key) {
  uvec lanes;
  for (int lane = 0; lane < LANES; lane++) lanes[lane] = lane;
  float best = 0;
  long winner = 0;
  for (long at = 0; at < size; at += LANES) {
    vec weight = *(const vec *)(weights + at);
    uvec bits = mixed(mixed((lanes + (uint32_t)at) * 0x61C88647u + key[0]) ^ key[1]);
    vec uniform = (__builtin_convertvector((ivec)(bits >> 1), vec) + 0.5f) * 0x1p-31f;
    ivec hopeful = (weight > best * uniform) & (weight >= min_p) & (weight > beaten);
    if (!any(hopeful)) continue;
    for (int lane = 0; lane < LANES; lane++) {
      if (!hopeful[lane] || weight[lane] <= best * uniform[lane]) continue;
      float score = weight[lane] / -log1pf(-MIN(uniform[lane], 1 - 0x1p-24f));
      if (score > best) best = score, winner = at + lane;
    }
  }
  return winner;
}

static float mass_above(const float *weights, long size, float least) {
  vec mass = {};
  for (long at = 0; at < size; at += LANES) {
    vec weight = *(const vec *)(weights + at);
    mass += pick(weight > least, weight, splat(0));
  }
  return sum_lanes(mass);
}

static long draw(const float *logits, long vocabulary, struct settings s, float floor, const uint32_t *key, float *x) {
  long size = PARTS(vocabulary, LANES) * LANES;
  *(vec *)(x + size - LANES) = splat(-INFINITY);
  memcpy(x, logits, vocabulary * sizeof(float));
  vec highest = splat(-INFINITY);
  for (long at = 0; at < size; at += LANES) {
    vec next = *(vec *)(x + at);
    highest = larger(pick(next == next, next, splat(INFINITY)), highest);
  }
  float top = -INFINITY;
  for (int lane = 0; lane < LANES; lane++) top = MAX(top, highest[lane]);
  if (!isfinite(top)) return -1;
  if (!(s.temperature > 0)) {
    long at = 0;
    while (!any(*(vec *)(x + at) == top)) at += LANES;
    while (x[at] != top) at++;
    return at;
  }
  for (long at = 0; at < size; at += LANES) {
    vec next = *(vec *)(x + at), scaled = (next - top) / s.temperature;
    *(vec *)(x + at) = pick((next >= floor) & (scaled > -60), exponential(scaled), splat(0));
  }
  float allowed = s.top_p < 1 ? s.top_p * mass_above(x, size, 0) : 0;
  for (float beaten = 0;;) {
    long winner = race(x, size, s.min_p, beaten, key);
    float above = s.top_p < 1 ? mass_above(x, size, beaten = x[winner]) : 0;
    if (!(above > 0 && above >= allowed)) return winner;
  }
}

// `scratch` has `room` floats for each thread: the vocabulary, rounded up to whole vectors.
void sample(const float *logits, long stride, long requests, long vocabulary, const struct settings *settings,
            const uint32_t *keys, const float *floors, long *tokens, float *scratch, long room, long threads) {
#pragma omp parallel for schedule(dynamic) num_threads(threads) if (threads > 1)
  for (long i = 0; i < requests; i++) {
    float *own = scratch + room * omp_get_thread_num();
    tokens[i] = draw(logits + i * stride, vocabulary, settings[i], floors[i], keys + 2 * i, own);
  }
}
