// y = x W, with the norm before it and the activation or residual after it.
//
// W is packed into panels of two vectors' worth of outputs: [panel][input / pack][2][LANES][pack].
// While one panel is multiplied the next is fetched, so that a small batch costs the longer of its arithmetic and
// its memory traffic, and not their sum.
#pragma once
#include "team.h"

#define PACK (32 / WEIGHT_BITS)  // weights in one lane, as a rule
#define PANEL (2 * LANES)
#define TILE (REGISTERS == 32 ? 12 : 6)  // rows whose sums stay in registers
#define BLOCK_BYTES (320 << 10)          // of x, which stay in L2 while all panels pass

#if WEIGHT_BITS == 16 && defined(__AVX512BF16__)
#include <immintrin.h>
#define PAIRS 1  // x is rounded to bfloat16, and multiplied two inputs at a time
#else
#define PAIRS 0
#endif
#define CHUNK (LANES << PAIRS)  // inputs in one vector of x

const long lanes = LANES, tile_size = TILE;  // for panels.py

struct matrix {
  const uvec *panels;
  const float *scale, *bias;  // for each output, or NULL
  long inputs, outputs;
  long pack;  // PACK, or 2 where float32 weights are whole in bfloat16
};

enum finish { STORE, ADD, SWIGLU };  // for SWIGLU, a panel has a vector of gates and a vector of values

INLINE vec unpack(uvec lane, int pack, int index) {
  if (pack == 4) return __builtin_convertvector((ivec)(lane << (24 - 8 * index)) >> 24, vec);
  if (pack == 2) return index ? (vec)(lane & 0xffff0000) : (vec)(lane << 16);
  return (vec)lane;
}

// `x` is a tile, as [chunk][TILE] vectors. For each two vectors of `w`, `pace` bytes from `ahead` on are fetched.
INLINE void sum_tile(int rows, int pack, const vec *x, const uvec *w, long chunks, vec *sums, const char *ahead,
                     long pace) {
  vec left[TILE] = {}, right[TILE] = {};
  for (; chunks--; x += TILE) {
    _Pragma("GCC unroll 2") for (int at = 0; at < LANES; at += PAIRS ? 1 : pack, w += 2) {
      __builtin_prefetch(ahead, 0, 2);
      if (pace > 64) __builtin_prefetch(ahead + 64, 0, 2);
      ahead += pace;
#if PAIRS
      __m512bh first = (__m512bh)w[0], second = (__m512bh)w[1];
      UNROLL for (int row = 0; row < rows; row++) {
        __m512bh pair = (__m512bh)splat(((const float *)(x + row))[at]);
        left[row] = _mm512_dpbf16_ps(left[row], first, pair);
        right[row] = _mm512_dpbf16_ps(right[row], second, pair);
        SETTLE(left[row]);
        SETTLE(right[row]);
      }
#else
      UNROLL for (int index = 0; index < pack; index++) {
        vec first = unpack(w[0], pack, index), second = unpack(w[1], pack, index);
        UNROLL for (int row = 0; row < rows; row++) {
          float value = ((const float *)(x + row))[at + index];
          left[row] += first * value;
          right[row] += second * value;
          SETTLE(left[row]);
          SETTLE(right[row]);
        }
      }
#endif
    }
  }
  UNROLL for (int row = 0; row < rows; row++) sums[2 * row] = left[row], sums[2 * row + 1] = right[row];
}

__attribute__((noinline)) static void sum_any_tile(int rows, int pack, const vec *x, const uvec *w, long chunks,
                                                   vec *sums, const char *ahead, long pace) {
#define CASE(n)                                                                                              \
  if (n <= TILE && rows == n && PACK == 1 && pack == 2) return sum_tile(n, 2, x, w, chunks, sums, ahead, pace); \
  if (n <= TILE && rows == n) return sum_tile(n, PACK, x, w, chunks, sums, ahead, pace);
  CASE(1) CASE(2) CASE(3) CASE(4) CASE(5) CASE(6) CASE(7) CASE(8) CASE(9) CASE(10) CASE(11) CASE(12)
}

INLINE void finish_tile(const struct matrix *w, long panel, const vec *sums, int rows, enum finish finish, float *y) {
  for (int row = 0; row < rows; row++) {
    vec pair[2] = {sums[2 * row], sums[2 * row + 1]};
    UNROLL for (int half = 0; half < 2; half++) {
      if (w->scale) pair[half] *= ((const vec *)w->scale)[2 * panel + half];
      if (w->bias) pair[half] += ((const vec *)w->bias)[2 * panel + half];
      if (finish == SWIGLU) continue;
      vec *out = (vec *)(y + row * w->outputs) + 2 * panel + half;
      if (finish == ADD) pair[half] += *out;
      *out = pair[half];
    }
    if (finish == SWIGLU) ((vec *)(y + row * w->outputs / 2))[panel] = pair[0] / (1 + exponential(-pair[0])) * pair[1];
  }
}

INLINE void pack_row(const float *x, long inputs, const float *norm, float epsilon, vec *tile) {
  float factor = norm ? inverse_rms(x, inputs, epsilon) : 1;
  for (long i = 0; i < inputs / LANES; i++) {
    vec value = ((const vec *)x)[i];
    if (norm) value = value * factor * ((const vec *)norm)[i];
    if (PAIRS)
      ((hvec *)(tile + i / 2 * TILE))[i % 2] = narrow(value);
    else
      tile[i * TILE] = value;
  }
}

// `packed` has room for `rows` rows of x, rounded up to whole tiles.
static void multiply(struct member *me, const float *x, long rows, const float *norm, float epsilon,
                     const struct matrix *w, enum finish finish, float *y, vec *packed) {
  long tiles = PARTS(rows, TILE), chunks = w->inputs / CHUNK, panels = w->outputs / PANEL;
  long panel_size = w->inputs / w->pack * 2;
  long blocks = PARTS(tiles, MAX(BLOCK_BYTES / (chunks * TILE * (long)sizeof(vec)), 8));
#define FIRST_ROW(tile) ((tile) * rows / tiles)

  FOR_TASKS(tile, me, tiles)
  for (long row = FIRST_ROW(tile); row < FIRST_ROW(tile + 1); row++)
    pack_row(x + row * w->inputs, w->inputs, norm, epsilon, packed + tile * chunks * TILE + row - FIRST_ROW(tile));

  open_phase(me, blocks * panels);
  for (long task = claim(me), next; task >= 0; task = next < 0 ? claim(me) : next) {
    next = task + 2 * me->threads <= me->count ? claim(me) : -1;  // the last few are left to whoever is free
    long block = task / panels, panel = task % panels;
    long first = block * tiles / blocks, end = (block + 1) * tiles / blocks;
    long pace = next < 0 ? 0 : PARTS(2 * (long)sizeof(vec), end - first);
    const char *ahead = (const char *)(w->panels + MAX(next, 0) % panels * panel_size);
    for (long tile = first; tile < end; tile++, ahead += pace * panel_size / 2) {
      vec sums[2 * TILE];
      int height = FIRST_ROW(tile + 1) - FIRST_ROW(tile);
      sum_any_tile(height, w->pack, packed + tile * chunks * TILE, w->panels + panel * panel_size, chunks, sums, ahead,
                   pace);
      finish_tile(w, panel, sums, height, finish, y + FIRST_ROW(tile) * (w->outputs >> (finish == SWIGLU)));
    }
  }
  close_phase(me);
}
