// These kernels compute attention over runs of slots. The runs are a segment's ancestors in
// training and its cache pages in prefill, so both share this code and its order of summation.
//
// Queries fill the SIMD lanes: scores are [keys, queries], and keys and values are read in place.
#include "tile.h"

namespace {

// A Block is `count` queries of one segment and one key/value head. Query i is head `i % group` of
// that head's group, at the segment's token `i / group`.
struct Block {
  i64 segment, kv_head, first, count;
};

// A Layout mirrors `areno.batch.forest.Visibility`, and adds the sizes of q [tokens, heads, dim]
// and of k, v [slots, kv_heads, dim].
struct Layout {
  i64 segments;
  const i64 *token_offsets, *run_offsets, *runs;
  i64 heads, kv_heads, dim;
  i64 window;        // how many tokens a query sees, itself included; 0 means all
  const i64* ahead;  // [tokens]: how many later tokens each one also sees; may be null

  i64 group() const { return heads / kv_heads; }

  std::vector<Block> blocks() const {
    std::vector<Block> all;
    for (i64 s = 0; s < segments; ++s) {
      const i64 queries = (token_offsets[s + 1] - token_offsets[s]) * group();
      for (i64 head = 0; head < kv_heads; ++head)
        for (i64 first = 0; first < queries; first += kTileCols)
          all.push_back({s, head, first, std::min(kTileCols, queries - first)});
    }
    return all;
  }
};

thread_local Scratch scratch;

// A Window holds one block's queries and the range of keys that they can see.
class Window {
 public:
  i64 count, keys, width, dim;

  Window(const Layout& layout, Block block)
      : count(block.count), width(ceil_div(count, kLanes) * kLanes), dim(layout.dim),
        stride_(layout.kv_heads * dim), head_offset_(block.kv_head * dim),
        runs_(layout.runs + 2 * layout.run_offsets[block.segment]) {
    const i64 start = layout.token_offsets[block.segment], group = layout.group();
    i64 total = 0;
    for (i64 r = layout.run_offsets[block.segment]; r < layout.run_offsets[block.segment + 1]; ++r)
      total += layout.runs[2 * r + 1];
    const i64 past = total - (layout.token_offsets[block.segment + 1] - start);
    for (i64 i = 0; i < count; ++i) {
      const i64 query = block.first + i;
      rows_[i] = (start + query / group) * layout.heads + block.kv_head * group + query % group;
      const i64 end = past + query / group + 1;
      first_[i] = layout.window ? std::max<i64>(0, end - layout.window) : 0;
      seen_[i] = std::min(total, end + (layout.ahead ? layout.ahead[start + query / group] : 0));
    }
    // Keys are numbered from the first key that any query sees.
    skipped_ = first_[0];
    for (i64 i = 0; i < count; ++i) first_[i] -= skipped_, seen_[i] -= skipped_;
    keys = *std::max_element(seen_, seen_ + count);
  }

  // Returns query i's row in a [tokens * heads, ...] tensor.
  i64 row(i64 i) const { return rows_[i]; }

  // Copies this block's rows of `source` into `to` [count, dim].
  void gather(const float* source, float* to) const {
    for (i64 i = 0; i < count; ++i) std::copy_n(source + rows_[i] * dim, dim, to + i * dim);
  }

  void scatter(const float* from, const float* factors, float* target) const {
    for (i64 i = 0; i < count; ++i)
      each_vector(dim, [&](i64 d, i64 n) {
        store(target + rows_[i] * dim + d, load(from + i * dim + d, n) * factors[i], n);
      });
  }

  // out[keys, width] = slots[keys, dim] @ source[count, dim].T; `lanes` is [dim, width] scratch.
  void project(const float* slots, const float* source, float* lanes, float* out) const {
    if (count < width) std::fill_n(lanes, dim * width, 0.f);
    for (i64 i = 0; i < count; ++i)
      for (i64 d = 0; d < dim; ++d) lanes[d * width + i] = source[rows_[i] * dim + d];
    each_run([&](i64 key, i64 offset, i64 length) {
      multiply(length, width, dim, {slots + offset, stride_, 1}, {lanes, width},
               {out + key * width, width}, false);
    });
  }

  // out[count, dim] = weights[keys, width].T @ slots[keys, dim]
  void mix(const float* weights, const float* slots, float* out) const {
    each_run([&](i64 key, i64 offset, i64 length) {
      multiply(count, dim, length, {weights + key * width, 1, width}, {slots + offset, stride_},
               {out, dim}, key > 0);
    });
  }

  // slots[keys, dim] += weights[keys, count] @ rows[count, dim]
  void spread(const float* weights, const float* rows, float* slots) const {
    each_run([&](i64 key, i64 offset, i64 length) {
      multiply(length, dim, count, {weights + key * width, width, 1}, {rows, dim},
               {slots + offset, stride_}, true);
    });
  }

  void soft_cap(float* scores, float scale, float cap) const {
    for (i64 at = 0; cap && at < keys * width; at += kLanes)
      store(scores + at, soft_capped(load(scores + at), scale, cap));
  }

  void hide_unseen(float* scores) const {
    for (i64 i = 0; i < count; ++i) {
      for (i64 key = 0; key < first_[i]; ++key) scores[key * width + i] = -INFINITY;
      for (i64 key = seen_[i]; key < keys; ++key) scores[key * width + i] = -INFINITY;
    }
  }

 private:
  // Calls body(first key, offset into k or v, key count) over the runs, in pieces that fit in L1.
  template <class Body>
  INLINE void each_run(Body body) const {
    const i64* run = runs_;
    for (i64 key = 0, skip = skipped_; key < keys; skip = std::max<i64>(0, skip - run[1]), run += 2)
      for (i64 done = skip; done < run[1] && key < keys;) {
        const i64 length = std::min({run[1] - done, keys - key, i64(48)});
        body(key, (run[0] + done) * stride_ + head_offset_, length);
        key += length, done += length;
      }
  }

  i64 stride_, head_offset_, skipped_;
  const i64* runs_;
  i64 rows_[kTileCols], first_[kTileCols], seen_[kTileCols];
};

}  // namespace

// Writes out [tokens, heads, dim] and each softmax's log-sum-exp, lse [tokens, heads]. A `cap`
// of 0 means none, and `sinks` [heads] may be null.
static void attention(i64 threads, i64 segments, const i64* token_offsets, const i64* run_offsets,
                      const i64* runs, i64 heads, i64 kv_heads, i64 dim, i64 window,
                      const i64* ahead, float scale, float cap, const float* sinks, const float* q,
                      const float* k, const float* v, float* out, float* lse) {
  const Layout layout{segments, token_offsets, run_offsets, runs, heads, kv_heads, dim, window, ahead};
  const std::vector<Block> blocks = layout.blocks();
  parallel_for<Schedule::kDynamic>(threads, blocks.size(), [&](i64 b) {
    const Window w(layout, blocks[b]);
    float* rows = scratch.floats(kTileCols * (dim + w.keys));
    float* scores = rows + kTileCols * dim;
    w.project(k, q, rows, scores);
    w.soft_cap(scores, scale, cap);
    w.hide_unseen(scores);
    float inverse[kTileCols];
    for (i64 lane = 0; lane < w.width; lane += kLanes) {
      Vec top = splat(-INFINITY), total{};
      for (i64 key = 0; key < w.keys; ++key) top = vmax(top, load(scores + key * w.width + lane));
      for (i64 key = 0; key < w.keys; ++key) {
        float* at = scores + key * w.width + lane;
        const Vec weight = vexp((load(at) - top) * scale);
        store(at, weight);
        total += weight;
      }
      for (i64 i = 0; sinks && i < kLanes && lane + i < w.count; ++i)
        total[i] += sink_weight(sinks[w.row(lane + i) % heads], top[i], scale);
      store(inverse + lane, 1.f / total);
      for (i64 i = 0; i < kLanes && lane + i < w.count; ++i)
        lse[w.row(lane + i)] = top[i] * scale + std::log(total[i]);
    }
    w.mix(scores, v, rows);
    w.scatter(rows, inverse, out);
  });
}
KERNEL(attention);

// dk and dv are [parts, slots, kv_heads, dim]. The caller zeroes them, and sums them over parts.
// Segments share ancestors, so only one thread may write a given head of a given part.
static void attention_backward(i64 threads, i64 segments, const i64* token_offsets,
                               const i64* run_offsets, const i64* runs, i64 heads, i64 kv_heads,
                               i64 dim, i64 window, const i64* ahead, float scale, float cap,
                               const float* q, const float* k, const float* v,
                               const float* out, const float* lse, const float* dout, i64 parts,
                               i64 slots, float* dq, float* dk, float* dv) {
  const Layout layout{segments, token_offsets, run_offsets, runs, heads, kv_heads, dim, window, ahead};
  const std::vector<Block> blocks = layout.blocks();
  parallel_for<Schedule::kDynamic>(threads, parts * kv_heads, [&](i64 task) {
    const i64 part = task / kv_heads, part_offset = part * slots * kv_heads * dim;
    i64 turn = 0;
    for (const Block& block : blocks) {
      if (block.kv_head != task % kv_heads || turn++ % parts != part) continue;
      const Window w(layout, block);
      float* rows = scratch.floats(kTileCols * (dim + 2 * w.keys));
      float* probs = rows + kTileCols * dim;
      float* dscores = probs + kTileCols * w.keys;
      w.project(k, q, rows, probs);
      w.soft_cap(probs, scale, cap);
      w.hide_unseen(probs);
      w.project(v, dout, rows, dscores);
      float norm[kTileCols] = {}, mean[kTileCols] = {}, ones[kTileCols];
      for (i64 i = 0; i < w.count; ++i) {
        norm[i] = lse[w.row(i)];
        mean[i] = dot(out + w.row(i) * dim, dout + w.row(i) * dim, dim);
        ones[i] = 1;
      }
      for (i64 key = 0; key < w.keys; ++key)
        for (i64 lane = 0; lane < w.width; lane += kLanes) {
          const i64 at = key * w.width + lane;
          const Vec scores = load(probs + at), p = vexp(scores * scale - load(norm + lane));
          Vec slope = splat(scale);
          if (cap) slope *= vmax(1.f - scores * scores * (scale * scale / cap / cap), Vec{});
          store(probs + at, p);
          store(dscores + at, p * (load(dscores + at) - load(mean + lane)) * slope);
        }
      w.gather(dout, rows);
      w.spread(probs, rows, dv + part_offset);
      w.gather(q, rows);
      w.spread(dscores, rows, dk + part_offset);
      w.mix(dscores, k, rows);
      w.scatter(rows, ones, dq);
    }
  });
}
KERNEL(attention_backward);
