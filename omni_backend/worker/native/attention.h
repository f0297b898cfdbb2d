// Attention over keys and values where they lie, in pages.
//
// Each lane has one query. So keys and values are only ever broadcast, the softmax never crosses lanes, and
// a mask is one comparison.
#pragma once
#include "vectors.h"

#define MAX_CHANNELS 256
#define STRIDE (MAX_CHANNELS + 16)  // not a power of two, which would put all keys into the same cache sets
#define KEYS 32                     // at a time
#define QUERIES 128                 // in one task
#define BAND (REGISTERS / 4)        // keys or channels whose sums stay in registers

#if KV_BITS == 16
typedef uint16_t stored;
#else
typedef float stored;
#endif

INLINE vec load_stored(const stored *at) {
  if (KV_BITS == 16) return widen(*(const hvec *)at);
  return *(const vec *)at;
}

INLINE void store(stored *at, vec value) {
  if (KV_BITS == 16)
    *(hvec *)at = narrow(value);
  else
    *(vec *)at = value;
}

// One head of one row: `paged` keys in pages, and then those of the step's own tokens.
struct row {
  stored *pool;  // this layer's and head's key, in slot 0 of page 0
  const long *pages;
  long paged, block_size, channels;
  long page_stride, slot_stride;
  const float *own;
  long own_stride;
};

INLINE stored *key_at(const struct row *row, uint32_t key) {
  uint32_t size = row->block_size;
  return row->pool + row->pages[key / size] * row->page_stride + key % size * row->slot_stride;
}

INLINE stored *value_at(const struct row *row, uint32_t key) {
  return key_at(row, key) + row->block_size * row->slot_stride;
}

struct window {  // on a row's keys and values
  long first, count, end;
  float keys[KEYS][STRIDE] __attribute__((aligned(64))), values[KEYS][STRIDE];
};

struct group {  // of up to two vectors of queries
  vec queries[MAX_CHANNELS][2] __attribute__((aligned(64))), found[MAX_CHANNELS][2], peak[2], total[2];
  ivec from[2], reach[2];
  long end;
};

INLINE void fill_window(const struct row *row, struct window *window) {
  for (long i = 0; i < window->count; i++) {
    long key = window->first + i;
    if (key < row->paged) {
      const stored *k = key_at(row, key), *v = value_at(row, key);
      for (long c = 0; c < row->channels; c += LANES)
        *(vec *)&window->keys[i][c] = load_stored(k + c), *(vec *)&window->values[i][c] = load_stored(v + c);
    } else {
      const float *k = row->own + (key - row->paged) * row->own_stride, *v = k + row->slot_stride;
      for (long c = 0; c < row->channels; c += LANES)
        *(vec *)&window->keys[i][c] = *(const vec *)(k + c), *(vec *)&window->values[i][c] = *(const vec *)(v + c);
    }
  }
}

INLINE void fetch(const stored *at, long channels) {
  for (long c = 0; c < channels; c += 64 / sizeof(stored)) __builtin_prefetch(at + c, 0, 2);
}

INLINE void sum_band(int width, vec sums[BAND][2], const float *x, int across, int along, vec (*w)[2], long depth) {
  for (; depth--; x += along, w++)
    UNROLL for (int i = 0; i < BAND; i++)
      UNROLL for (int half = 0; half < width; half++) sums[i][half] += (*w)[half] * x[i * across];
}

// One round of the running softmax. Meanwhile the next window's keys, below `fetch_end`, are fetched.
INLINE void absorb(int width, struct group *group, const struct row *row, const struct window *window, long fetch_end) {
  long count = MIN(window->count, group->end - window->first), next = window->first + KEYS;
  vec scores[KEYS][2], fade[2];
  for (long key = 0; key < count; key += BAND) {
    for (long i = next + key; i < MIN(next + key + BAND, fetch_end); i++) fetch(key_at(row, i), row->channels);
    vec sums[BAND][2] = {};
    sum_band(width, sums, window->keys[key], STRIDE, 1, group->queries, row->channels);
    UNROLL for (int i = 0; i < BAND; i++)
      UNROLL for (int half = 0; half < width; half++) scores[key + i][half] = sums[i][half];
  }
  UNROLL for (int half = 0; half < width; half++) {
    ivec from = group->from[half] - (int)window->first, reach = group->reach[half] - (int)window->first;
    vec peak = group->peak[half], total = {};
    for (int key = 0; key < count; key++)
      peak = pick((key >= from) & (key < reach) & (scores[key][half] > peak), scores[key][half], peak);
    for (int key = 0; key < count; key++) {
      if (!half && next + key < fetch_end) fetch(value_at(row, next + key), row->channels);
      total += scores[key][half] = pick((key >= from) & (key < reach), exponential(scores[key][half] - peak), (vec){});
    }
    fade[half] = exponential(group->peak[half] - peak);
    group->total[half] = group->total[half] * fade[half] + total;
    group->peak[half] = peak;
  }
  for (long c = 0; c < row->channels; c += BAND) {
    vec sums[BAND][2];
    UNROLL for (int i = 0; i < BAND; i++)
      UNROLL for (int half = 0; half < width; half++) sums[i][half] = group->found[c + i][half] * fade[half];
    sum_band(width, sums, &window->values[0][c], 1, STRIDE, scores, count);
    UNROLL for (int i = 0; i < BAND; i++)
      UNROLL for (int half = 0; half < width; half++) group->found[c + i][half] = sums[i][half];
  }
}

// Query i sees the keys below reach[i], and at most `sliding` of them.
__attribute__((noinline)) static void attend(const struct row *row, long count, const float **queries,
                                             const long *reach, long sliding, float **found) {
  struct group groups[QUERIES / (2 * LANES)];
  struct window window;
  window.first = INT32_MAX, window.end = 0;
  float scale = 1 / __builtin_sqrtf(row->channels);
  for (long i = 0; i < count; i++) {
    struct group *group = &groups[i / (2 * LANES)];
    int half = i / LANES % 2, lane = i % LANES;
    if (!lane) {
      for (long c = 0; c < row->channels; c++) group->queries[c][half] = group->found[c][half] = (vec){};
      group->peak[half] = splat(-1e30f), group->total[half] = (vec){};
      group->from[half] = group->reach[half] = (ivec){};
      if (!half) group->end = 0;
    }
    for (long c = 0; c < row->channels; c++) ((float *)&group->queries[c][half])[lane] = queries[i][c] * scale;
    long from = MAX(reach[i] - sliding, 0);
    group->from[half][lane] = from, group->reach[half][lane] = reach[i];
    group->end = MAX(group->end, reach[i]);
    window.first = MIN(window.first, from), window.end = MAX(window.end, reach[i]);
  }
  for (; window.first < window.end; window.first += KEYS) {
    window.count = MIN(KEYS, window.end - window.first);
    fill_window(row, &window);
    for (long i = 0; i < count; i += 2 * LANES) {
      struct group *group = &groups[i / (2 * LANES)];
      long fetch_end = i ? 0 : MIN(window.end, row->paged);
      if (group->end <= window.first) continue;
      if (count - i > LANES)
        absorb(2, group, row, &window, fetch_end);
      else
        absorb(1, group, row, &window, fetch_end);
    }
  }
  for (long i = 0; i < count; i++) {
    const struct group *group = &groups[i / (2 * LANES)];
    int half = i / LANES % 2, lane = i % LANES;
    float share = 1 / group->total[half][lane];
    for (long c = 0; c < row->channels; c++) found[i][c] = ((const float *)&group->found[c][half])[lane] * share;
  }
}
