// Attention for a decode step. It has too few queries to fill the lanes, so the keys do. Every sum
// is in the order of attention.cpp, and so has the same bits.
#include "columns.h"

namespace {

thread_local Scratch scratch;

// One key/value head of one token's context. Keys count from the first that it sees.
struct Context {
  const i64* pages;
  i64 page_size, skipped, keys, stride;

  // Calls body(first key, offset into k or v, keys) for each page's.
  template <class Body>
  void each_page(Body body) const {
    const i64* page = pages + skipped / page_size;
    for (i64 key = 0, at = skipped % page_size; key < keys; key += page_size - at, at = 0, ++page)
      body(key, (*page * page_size + at) * stride, std::min(page_size - at, keys - key));
  }
};

void fetch(const float* row, i64 dim) {
  for (i64 at = 0; at < dim; at += 16) __builtin_prefetch(row + at, 0, 2);
}

void attend(const Context& context, i64 count, i64 dim, float scale, const float* q, const float* k,
            const float* v, float* out) {
  const i64 keys = context.keys, width = ceil_div(keys, kLanes) * kLanes;
  float* scores = scratch.floats(count * width + 2 * (width + kLanes));
  i64* offsets = reinterpret_cast<i64*>(scores + count * width);
  context.each_page([&](i64 key, i64 offset, i64 length) {
    for (i64 i = 0; i < length; ++i) offsets[key + i] = offset + i * context.stride;
  });
  std::fill(offsets + keys, offsets + width + kLanes, offsets[keys - 1]);

  for (i64 key = 0; key < keys; key += kLanes) {
    Panel<float> panel;
    for (i64 i = 0; i < kLanes; ++i) {
      panel.rows[i] = k + offsets[key + i];
      fetch(k + offsets[key + kLanes + i], dim);
      fetch(v + offsets[key + i], dim);
    }
    across(count, dim, {q, dim}, panel, {scores + key, width}, nullptr);
  }
  float totals[kFewestRows] = {};
  for (float* row = scores; row < scores + count * width; row += width) {
    Vec tops = load(row);  // the padding repeats the last key
    for (i64 key = 0; key < width; key += kLanes) tops = vmax(tops, load(row + key));
    const float top = lane_max(tops);
    for (i64 key = 0; key < width; key += kLanes) store(row + key, vexp((load(row + key) - top) * scale));
  }
  for (i64 i = 0; i < count; ++i)
    for (i64 key = 0; key < keys; ++key) totals[i] += scores[i * width + key];
  context.each_page([&](i64 key, i64 offset, i64 length) {
    multiply(count, dim, length, {scores + key, width, 1}, {v + offset, context.stride}, {out, dim}, key > 0);
  });
  for (i64 i = 0; i < count; ++i) {
    const float inverse = 1.f / totals[i];
    for (i64 d = 0; d < dim; ++d) out[i * dim + d] *= inverse;
  }
}

}  // namespace

// `lengths`, `starts` and `pages` mirror `areno.forest.PageTable`. A window of 0 is none.
static void paged_attention(i64 threads, i64 tokens, const i64* lengths, const i64* starts,
                            const i64* pages, i64 page_size, i64 heads, i64 kv_heads, i64 dim,
                            i64 window, float scale, const float* q, const float* k,
                            const float* v, float* out) {
  const i64 group = heads / kv_heads, parts = ceil_div(group, kFewestRows);
#pragma omp parallel for num_threads(threads) schedule(dynamic)
  for (i64 task = 0; task < tokens * kv_heads * parts; ++task) {
    const i64 token = task / parts / kv_heads, head = task / parts % kv_heads;
    const i64 first = task % parts * kFewestRows, at = (token * heads + head * group + first) * dim;
    const i64 keys = window ? std::min(window, lengths[token]) : lengths[token];
    const Context context{pages + starts[token], page_size, lengths[token] - keys, keys, kv_heads * dim};
    attend(context, std::min(kFewestRows, group - first), dim, scale, q + at, k + head * dim,
           v + head * dim, out + at);
  }
}
KERNEL(paged_attention);
