// This kernel computes attention for a decode step. A step has too few queries to fill the SIMD
// lanes, so the keys fill them. Every sum is in the order of attention.cpp, so the results are
// bitwise the same.
#include "columns.h"

namespace {

thread_local Scratch scratch;

// A Context is the keys that one token sees, numbered from the first visible key. `stride` is the
// number of floats in a slot.
struct Context {
  const i64* pages;
  i64 page_size, skipped, keys, stride;

  // Calls body(first key, offset into k or v, key count) for each page.
  template <class Body>
  void each_page(Body body) const {
    const i64* page = pages + skipped / page_size;
    for (i64 key = 0, at = skipped % page_size; key < keys; key += page_size - at, at = 0, ++page)
      body(key, (*page * page_size + at) * stride, std::min(page_size - at, keys - key));
  }
};

// Turns `keys` scores, padded with copies of the last, into weights. Returns their sum.
float weigh(float* scores, i64 keys, float scale, float cap, const float* sink) {
  for (i64 key = 0; cap && key < keys; key += kLanes)
    store(scores + key, soft_capped(load(scores + key), scale, cap));
  Vec tops = load(scores);
  for (i64 key = 0; key < keys; key += kLanes) tops = vmax(tops, load(scores + key));
  const float top = lane_max(tops);
  for (i64 key = 0; key < keys; key += kLanes)
    store(scores + key, vexp((load(scores + key) - top) * scale));
  float total = 0;
  for (i64 key = 0; key < keys; ++key) total += scores[key];
  return sink ? total + sink_weight(*sink, top, scale) : total;
}

// Attends for `heads` neighbouring key/value heads, each with `group` queries. A page is read once
// for all the heads, while the next page is prefetched.
void attend(const Context& context, i64 heads, i64 group, i64 dim, float scale, float cap,
            const float* sinks, const float* q, const float* k, const float* v, float* out) {
  const i64 keys = context.keys, width = ceil_div(keys, kLanes) * kLanes, rows = heads * group;
  float* scores = scratch.floats(rows * width + 2 * (width + kLanes) + rows);
  i64* offsets = reinterpret_cast<i64*>(scores + rows * width);
  float* totals = reinterpret_cast<float*>(offsets + width + kLanes);
  context.each_page([&](i64 key, i64 offset, i64 length) {
    for (i64 i = 0; i < length; ++i) offsets[key + i] = offset + i * context.stride;
  });
  std::fill(offsets + keys, offsets + width + kLanes, offsets[keys - 1]);

  for (i64 key = 0; key < keys; key += kLanes) {
    const float* next = key + kLanes < keys ? k + offsets[key + kLanes] : v + offsets[0];
    for (i64 head = 0; head < heads; ++head) {
      Panel<float> panel;
      for (i64 i = 0; i < kLanes; ++i) panel.rows[i] = k + offsets[key + i] + head * dim;
      for (i64 row = head * group, end = row + group; row < end; row += kFewestRows)
        across(std::min(kFewestRows, end - row), dim, {q + row * dim, dim}, panel,
               {scores + row * width + key, width}, next + head * kLanes * dim);
    }
  }
  for (i64 row = 0; row < rows; ++row)
    totals[row] = weigh(scores + row * width, keys, scale, cap, sinks ? sinks + row : nullptr);
  context.each_page([&](i64 key, i64 offset, i64 length) {
    for (i64 head = 0, row = 0; head < heads; ++head, row += group) {
      const float* next = v + offsets[key + length] + head * length * dim;
      for (i64 at = 0; at < length * dim; at += 16) __builtin_prefetch(next + at);
      multiply(group, dim, length, {scores + row * width + key, width, 1},
               {v + offset + head * dim, context.stride}, {out + row * dim, dim}, key > 0);
    }
  });
  for (i64 row = 0; row < rows; ++row) {
    const float inverse = 1.f / totals[row];
    for (i64 d = 0; d < dim; ++d) out[row * dim + d] *= inverse;
  }
}

}  // namespace

// `lengths`, `starts` and `pages` mirror `areno.batch.forest.PageTable`. A `window` of 0 means no
// sliding window.
static void paged_attention(i64 threads, i64 tokens, const i64* lengths, const i64* starts,
                            const i64* pages, i64 page_size, i64 heads, i64 kv_heads, i64 dim,
                            i64 window, float scale, float cap, const float* sinks, const float* q,
                            const float* k, const float* v, float* out) {
  // A token's heads are split among threads only if there are fewer tokens than threads.
  const i64 group = heads / kv_heads, parts = std::min(kv_heads, ceil_div(threads, tokens));
  parallel_for<Schedule::kDynamic>(threads, tokens * parts, [=](i64 task) {
    const i64 token = task / parts, part = task % parts;
    const i64 first = kv_heads * part / parts, end = kv_heads * (part + 1) / parts;
    const i64 keys = window ? std::min(window, lengths[token]) : lengths[token];
    const i64 skipped = lengths[token] - keys, at = (token * heads + first * group) * dim;
    attend({pages + starts[token], page_size, skipped, keys, kv_heads * dim}, end - first, group,
           dim, scale, cap, sinks ? sinks + first * group : nullptr, q + at, k + first * dim,
           v + first * dim, out + at);
  });
}
KERNEL(paged_attention);
