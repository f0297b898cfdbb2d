// A step through a stack of transformer blocks, in one call. stack.py mirrors these structures.
// Built with -DWEIGHT_BITS=32, 16 or 8, -DKV_BITS=32 or 16, and -DCHANNELS for a head's size.
#include "attention.h"
#include "matmul.h"
#include "rope.h"

struct block {
  const float *attention_norm, *q_norm, *k_norm, *mlp_norm;
  struct matrix qkv, out, gate_up, down;
  long window;
};

struct segment {
  long first, count;  // among the step's tokens
  long context, first_page;
};

struct step {
  long threads, tokens, heads, kv_heads, rotary, block_size, pool_layers;
  long stores;  // the step's keys go into the pages; else they are attended to and dropped
  long keys_only;  // of the last block, nothing else is needed
  float epsilon;
  stored *pool;
  const struct segment *segments;
  long segment_count;
  const long *pages, *kv_lens;
  const float *cos, *sin;  // [token][rotary]
  float *hidden, *qkv, *inner;
  vec *packed;
};

INLINE struct row row_of(const struct step *s, const struct segment *segment, long layer, long head) {
  long slot_stride = s->kv_heads * CHANNELS, layer_stride = 2 * s->block_size * slot_stride;
  long own_stride = s->heads * CHANNELS + 2 * slot_stride;
  return (struct row){
      .pool = s->pool + layer * layer_stride + head * CHANNELS,
      .pages = s->pages + segment->first_page,
      .paged = segment->context + (s->stores ? segment->count : 0),
      .block_size = s->block_size,
      .page_stride = s->pool_layers * layer_stride,
      .slot_stride = slot_stride,
      .own = s->qkv + segment->first * own_stride + (s->heads + head) * CHANNELS,
      .own_stride = own_stride,
  };
}

static void place_tokens(struct member *me, const struct step *s, const struct block *block, long layer) {
  const struct segment *segment = s->segments;
  FOR_TASKS(task, me, PARTS(s->tokens, 8))
  for (long token = 8 * task; token < MIN(8 * task + 8, s->tokens); token++) {
    for (long head = 0; head < s->heads + s->kv_heads; head++)
      place_head(s->qkv + token * block->qkv.outputs + head * CHANNELS, head < s->heads ? block->q_norm : block->k_norm,
                 s->epsilon, s->cos + token * s->rotary, s->sin + token * s->rotary, s->rotary);
    if (!s->stores) continue;
    while (token >= segment->first + segment->count) segment++;
    struct row row = row_of(s, segment, layer, 0);
    long index = token - segment->first;
    const float *own = row.own + index * row.own_stride;
    stored *key = key_at(&row, segment->context + index), *value = value_at(&row, segment->context + index);
    for (long c = 0; c < row.slot_stride; c += LANES)
      store(key + c, *(const vec *)(own + c)), store(value + c, *(const vec *)(own + row.slot_stride + c));
  }
}

// From query `first` on, among those of a segment that share one head of keys.
static void attend_piece(const struct step *s, const struct block *block, long layer, const struct segment *segment,
                         long kv_head, long first) {
  long sharing = s->heads / s->kv_heads, count = MIN(QUERIES, segment->count * sharing - first), kv_lens[QUERIES];
  const float *queries[QUERIES];
  float *found[QUERIES];
  for (long i = 0; i < count; i++) {
    long token = segment->first + (first + i) / sharing, head = kv_head * sharing + (first + i) % sharing;
    queries[i] = s->qkv + token * block->qkv.outputs + head * CHANNELS;
    found[i] = s->inner + (token * s->heads + head) * CHANNELS;
    kv_lens[i] = s->kv_lens[token];
  }
  struct row row = row_of(s, segment, layer, kv_head);
  attend(&row, count, queries, kv_lens, block->window, found);
}

static void attend_all(struct member *me, const struct step *s, const struct block *block, long layer) {
  long tasks = 0, passed = 0;
#define PIECES(segment) PARTS((segment)->count * s->heads / s->kv_heads, QUERIES)
#define TASKS(segment) (s->kv_heads * PIECES(segment))
  const struct segment *segment = s->segments;
  for (long i = 0; i < s->segment_count; i++) tasks += TASKS(segment + i);
  FOR_TASKS(task, me, tasks) {
    while (task >= passed + TASKS(segment)) passed += TASKS(segment), segment++;
    long kv_head = (task - passed) / PIECES(segment), first = (task - passed) % PIECES(segment) * QUERIES;
    attend_piece(s, block, layer, segment, kv_head, first);
  }
}

void run_blocks(const struct step *s, const struct block *blocks, long first, long end) {
  struct team team = {};
#pragma omp parallel num_threads(s->threads)
  {
    struct member me = {&team, s->threads};
    for (long layer = first; layer < end; layer++) {
      const struct block *b = blocks + layer;
      multiply(&me, s->hidden, s->tokens, b->attention_norm, s->epsilon, &b->qkv, STORE, s->qkv, s->packed);
      place_tokens(&me, s, b, layer);
      if (s->keys_only && layer == end - 1) break;
      attend_all(&me, s, b, layer);
      multiply(&me, s->inner, s->tokens, NULL, 0, &b->out, ADD, s->hidden, s->packed);
      multiply(&me, s->hidden, s->tokens, b->mlp_norm, s->epsilon, &b->gate_up, SWIGLU, s->inner, s->packed);
      multiply(&me, s->inner, s->tokens, NULL, 0, &b->down, ADD, s->hidden, s->packed);
    }
  }
}

void project(const struct matrix *w, const float *norm, float epsilon, const float *x, long rows, float *y,
             vec *packed, long threads) {
  struct team team = {};
#pragma omp parallel num_threads(threads)
  multiply(&(struct member){&team, threads}, x, rows, norm, epsilon, w, STORE, y, packed);
}
