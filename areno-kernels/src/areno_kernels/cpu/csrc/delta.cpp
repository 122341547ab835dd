// These kernels run the gated delta rule one head at a time, so that the head's state stays in the
// CPU's cache. Each token is one step, so the result does not depend on where a sequence is cut.
// Without `beta`, a value is added as it is. That is linear attention, and Mamba-2's scan.
#include "tile.h"

namespace {

// The backward pass keeps a state for every chunk, and for every token of one chunk.
constexpr i64 kChunk = 16;

// to = x * a + y * b
INLINE void blend(float* to, const float* x, float a, const float* y, float b, i64 size) {
  each_vector(size, [&](i64 i, i64 n) {
    store(to + i, madd(load(y + i, n), splat(b), load(x + i, n) * a), n);
  });
}

// As `dot`, but the lanes are summed as a tree. Only gradients need no fixed order.
INLINE float quick_dot(const float* a, const float* b, i64 size) {
  using Four = float __attribute__((vector_size(16)));
  Vec total{};
  each_vector(size, [&](i64 i, i64 n) { total = madd(load(a + i, n), load(b + i, n), total); });
  Four parts[kLanes / 4], sum{};
  std::memcpy(parts, &total, sizeof total);
  for (const Four& part : parts) sum += part;
  return (sum[0] + sum[2]) + (sum[1] + sum[3]);
}

// A Rule holds the inputs. Its token index `t` runs across all heads. `decays` is 1, or `keys` if
// each channel has its own decay.
struct Rule {
  i64 keys, values, decays;
  const float *q, *k, *v, *log_decay, *beta;

  void decay(i64 t, float* kept) const {
    for (i64 i = 0; i < keys; ++i) kept[i] = i < decays ? std::exp(log_decay[t * decays + i]) : kept[0];
  }

  // to[values] = weights[keys] @ state
  void read(const float* weights, const float* state, float* to) const {
    constexpr i64 kChains = 4;  // each multiply-add waits for the last one of its chain
    i64 col = 0;
    for (; col + kChains * kLanes <= values; col += kChains * kLanes)
      tile<1, kChains, false, false, false>(keys, {weights, 0, 1}, {state + col, values}, {to + col, values}, false, 0, {});
    multiply(1, values - col, keys, {weights, 0, 1}, {state + col, values}, {to + col, values}, false);
  }

  // Advances the state by token `t`. `after` may alias `before`. `work` has room for 2 * keys.
  void step(i64 t, const float* before, float* after, float* error, float* work) const {
    const float* key = k + t * keys;
    float *kept = work, *faded = work + keys;
    decay(t, kept);
    if (beta) {
      for (i64 i = 0; i < keys; ++i) faded[i] = kept[i] * key[i];
      read(faded, before, error);
      blend(error, v + t * values, 1, error, -1, values);
    } else {
      std::copy_n(v + t * values, values, error);
    }
    for (i64 i = 0; i < keys; ++i)
      blend(after + i * values, before + i * values, kept[i], error, rate(t) * key[i], values);
  }

  float rate(i64 t) const { return beta ? beta[t] : 1; }
};

thread_local Scratch scratch;

}  // namespace

// `states` holds the initial states on entry, and the final states on return. If there are `slots`,
// each `group` of heads has its states in that slot.
static void delta_rule(i64 threads, i64 heads, i64 tokens, i64 keys, i64 values, i64 decays,
                       const float* q, const float* k, const float* v, const float* log_decay,
                       const float* beta, float* states, const i64* slots, i64 group, float* out) {
  const Rule rule{keys, values, decays, q, k, v, log_decay, beta};
  parallel_for(threads, heads, [=](i64 head) {
    const i64 place = slots ? slots[head / group] * group + head % group : head;
    float *state = states + place * keys * values, *error = scratch.floats(values + 2 * keys);
    for (i64 t = head * tokens; t < (head + 1) * tokens; ++t) {
      rule.step(t, state, state, error, error + values);
      rule.read(q + t * keys, state, out + t * values);
    }
  });
}
KERNEL(delta_rule);

// `d_states` holds the gradients of the final states on entry, and of the initial states on return.
// The caller zeroes `d_decay`.
static void delta_rule_backward(i64 threads, i64 heads, i64 tokens, i64 keys, i64 values,
                                i64 decays, const float* q, const float* k, const float* v,
                                const float* log_decay, const float* beta, const float* states,
                                const float* d_out, float* d_q, float* d_k, float* d_v,
                                float* d_decay, float* d_beta, float* d_states) {
  const Rule rule{keys, values, decays, q, k, v, log_decay, beta};
  const i64 size = keys * values, chunks = ceil_div(tokens, kChunk);
  parallel_for(threads, heads, [=](i64 head) {
    float* starts = scratch.floats((chunks + kChunk + 1) * size + kChunk * values + 2 * keys);
    float *each = starts + chunks * size, *errors = each + (kChunk + 1) * size;
    float *work = errors + kChunk * values, *d_state = d_states + head * size;
    const i64 first = head * tokens;

    std::copy_n(states + head * size, size, starts);
    for (i64 i = 0; i < (chunks - 1) * kChunk; ++i) {
      float* next = starts + (i / kChunk + 1) * size;
      rule.step(first + i, i % kChunk ? next : next - size, next, errors, work);
    }

    for (i64 chunk = chunks - 1; chunk >= 0; --chunk) {
      const i64 start = first + chunk * kChunk, count = std::min(kChunk, tokens - chunk * kChunk);
      std::copy_n(starts + chunk * size, size, each);
      for (i64 n = 0; n < count; ++n)
        rule.step(start + n, each + n * size, each + (n + 1) * size, errors + n * values, work);

      for (i64 n = count - 1, t = start + n; n >= 0; --n, --t) {
        const float *before = each + n * size, *after = before + size, *key = k + t * keys;
        const float *error = errors + n * values, *d_output = d_out + t * values;
        float *d_error = d_v + t * values, *kept = work;
        for (i64 i = 0; i < keys; ++i) {
          float* row = d_state + i * values;
          d_q[t * keys + i] = quick_dot(after + i * values, d_output, values);
          blend(row, row, 1, d_output, q[t * keys + i], values);
        }
        rule.read(key, d_state, d_error);
        if (beta) d_beta[t] = quick_dot(d_error, error, values);
        for (i64 j = 0; j < values; ++j) d_error[j] *= rule.rate(t);
        rule.decay(t, kept);
        for (i64 i = 0; i < keys; ++i) {
          float* row = d_state + i * values;
          const float* old = before + i * values;
          const float recalled = beta ? kept[i] : 0;  // how much of the old row was in the error
          d_k[t * keys + i] = rule.rate(t) * quick_dot(row, error, values) - recalled * quick_dot(old, d_error, values);
          blend(row, row, kept[i], d_error, -recalled * key[i], values);
          d_decay[t * decays + (decays > 1 ? i : 0)] += quick_dot(row, old, values);
        }
      }
    }
  });
}
KERNEL(delta_rule_backward);
