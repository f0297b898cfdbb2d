// Vectors as wide as this CPU has them, in GCC's and Clang's portable notation.
#pragma once
#include <stdint.h>
#include <string.h>

#if defined(__AVX512F__)
#define LANES 16
#elif defined(__AVX__)
#define LANES 8
#else
#define LANES 4
#endif
#if defined(__AVX512F__) || defined(__aarch64__)
#define REGISTERS 32
#else
#define REGISTERS 16
#endif

#define INLINE static inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define PARTS(total, size) (((total) + (size) - 1) / (size))

typedef float vec __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef int32_t ivec __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef uint32_t uvec __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef uint16_t hvec __attribute__((vector_size(2 * LANES), aligned(2), may_alias));  // of bfloat16

INLINE vec splat(float x) { return x - (vec){}; }
INLINE vec pick(ivec mask, vec yes, vec no) { return (vec)(((ivec)yes & mask) | ((ivec)no & ~mask)); }
INLINE vec widen(hvec x) { return (vec)(__builtin_convertvector(x, uvec) << 16); }

INLINE hvec narrow(vec x) {
  uvec bits = (uvec)x, nearest = (uvec)pick(x == x, (vec)(bits + 0x7fff + (bits >> 16 & 1)), x);
  return __builtin_convertvector(nearest >> 16, hvec);
}

// To within two ulps. A NaN stays one. The floor keeps later products clear of denormals, which are slow.
INLINE vec exponential(vec x) {
  x = pick(x < -60, splat(-60), pick(x > 88, splat(88), x));
  vec shifted = x * 1.44269504f + 0x1.8p23f, twos = shifted - 0x1.8p23f;
  vec r = x - twos * 0.693359375f + twos * 2.12194440e-4f, series = splat(1.f / 5040);
  const float factors[] = {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 0.5f, 1, 1};
  UNROLL for (int i = 0; i < 7; i++) series = series * r + factors[i];
  return series * (vec)(((uvec)shifted + 127) << 23);
}

INLINE float inverse_rms(const float *x, long size, float epsilon) {
  vec squares = {};
  for (long i = 0; i < size; i += LANES) squares += *(vec *)(x + i) * *(vec *)(x + i);
  float total = 0;
  for (int lane = 0; lane < LANES; lane++) total += squares[lane];
  return 1 / __builtin_sqrtf(total / size + epsilon);
}
