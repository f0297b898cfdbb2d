// A diffusion transformer's ops, in float32. dit.py checks their operands. Built as stack.c is.
#include "attention.h"
#include "matmul.h"
#include "rope.h"

#define TOKENS 8  // in one task

const long piece_size = QUERIES;

void linear(float *y, const float *x, const uvec *panels, const float *bias, vec *packed, long rows, long inputs,
            long outputs, long pack, long adds, long threads) {
  struct team team = {};
  struct matrix w = {panels, NULL, bias, inputs, outputs, pack};
#pragma omp parallel num_threads(threads)
  multiply(&(struct member){&team, threads}, x, rows, NULL, 0, &w, adds ? ADD : STORE, y, packed);
}

// As approximated by tanh, which is the same as this sigmoid.
void gelu(vec *x, long size, long threads) {
#pragma omp parallel for num_threads(threads) schedule(dynamic, 1024)
  for (long i = 0; i < size / LANES; i++) x[i] /= 1 + exponential(-1.59576912f * x[i] * (1 + 0.044715f * x[i] * x[i]));
}

// `delta` may be NULL.
void add_modulate(vec *total, vec *normed, const vec *hidden, const vec *delta, const vec *gate, const vec *scale,
                  const vec *shift, const long *lines, long tokens, long width, long sandwich, long threads,
                  float epsilon) {
  long vectors = width / LANES;
#pragma omp parallel for num_threads(threads) schedule(dynamic, TOKENS)
  for (long token = 0; token < tokens; token++) {
    long own = token * vectors, line = lines[token] * vectors;
    float factor = delta && sandwich ? inverse_rms((const float *)(delta + own), width, epsilon) : 1;
    vec sum = {};
    for (long i = 0; i < vectors; i++) {
      vec value = hidden[own + i];
      if (delta) value += delta[own + i] * factor * gate[line + i];
      sum += total[own + i] = value;
    }
    float mean = sandwich ? 0 : sum_lanes(sum) / width;
    for (long i = 0; i < vectors; i++) normed[own + i] = total[own + i] - mean;
    factor = inverse_rms((const float *)(normed + own), width, epsilon);
    for (long i = 0; i < vectors; i++) {
      normed[own + i] *= factor * scale[line + i];
      if (!sandwich) normed[own + i] += shift[line + i];
    }
  }
}

// In place, with as many heads of keys as of queries. `norms` and `branches` may be NULL.
void norm_and_rotate(float *qkv, const float *cos_sin, const float *norms, const long *branches, long tokens,
                     long heads, long pairs, long threads, float epsilon) {
#pragma omp parallel for num_threads(threads) schedule(dynamic, TOKENS)
  for (long token = 0; token < tokens; token++)
    for (long head = 0; head < 2 * heads; head++) {
      const float *norm = norms ? norms + (2 * (branches ? branches[token] : 0) + head / heads) * CHANNELS : NULL;
      place_head(qkv + (token * 3 * heads + head) * CHANNELS, norm, epsilon, cos_sin + token * pairs,
                 cos_sin + (tokens + token) * pairs, pairs);
    }
}

// A piece is the first of some queries, and the first and the end of their row's tokens.
void joint_attention(float *y, const float *q, const float *k, const float *v, const long (*pieces)[3], long count,
                     long heads, long stride, long threads) {
#pragma omp parallel for num_threads(threads) schedule(dynamic)
  for (long task = 0; task < heads * count; task++) {
    const long *piece = pieces[task % count], head = task / count, first = piece[0], start = piece[1], end = piece[2];
    const float *queries[QUERIES];
    float *found[QUERIES];
    long kv_lens[QUERIES], size = MIN(QUERIES, end - first);
    for (long i = 0; i < size; i++) {
      queries[i] = q + (first + i) * stride + head * CHANNELS;
      found[i] = y + ((first + i) * heads + head) * CHANNELS;
      kv_lens[i] = end - start;
    }
    struct row row = {.own = k + start * stride + head * CHANNELS, .own_stride = stride, .slot_stride = v - k};
    attend(&row, size, queries, kv_lens, end - start, found);
  }
}
