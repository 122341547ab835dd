// These kernels run the recurrent layers: a short causal convolution, and the gated delta rule.
// Without `beta`, a value is added as it is. That is linear attention, and Mamba-2's scan.
//
// Each token is one step, so the result does not depend on where a sequence is cut. The columns of
// a head's state never mix, so they are scanned a strip at a time, which stays in the L1 cache.
#include "simd.h"

namespace {

constexpr i64 kVectors = 4, kWidth = kVectors * kLanes;  // of a strip
// The backward pass keeps a state for every chunk, and for every token of one chunk.
constexpr i64 kChunk = 12;

#define EACH_VECTOR _Pragma("GCC unroll 4") for (i64 j = 0; j < kVectors; ++j)

// A Row is one row of a strip. Columns past the end of the state are zero.
struct Row {
  Vec at[kVectors];

  static INLINE Row of(const float* from, i64 width) {
    Row row;
    EACH_VECTOR row.at[j] = j * kLanes < width ? load(from + j * kLanes, width - j * kLanes) : Vec{};
    return row;
  }

  INLINE void write(float* to, i64 width) const {
    EACH_VECTOR if (j * kLanes < width) store(to + j * kLanes, at[j], width - j * kLanes);
  }

  INLINE Row operator*(float factor) const {
    Row row;
    EACH_VECTOR row.at[j] = at[j] * factor;
    return row;
  }

  INLINE Row plus(float factor, const Row& other) const {
    Row row;
    EACH_VECTOR row.at[j] = madd(splat(factor), other.at[j], at[j]);
    return row;
  }

  // Returns each lane's part of the dot product with `other`.
  INLINE Vec dot(const Row& other) const {
    Vec total{};
    EACH_VECTOR total = madd(at[j], other.at[j], total);
    return total;
  }
};

// As `lane_sum`, but as a tree. Only gradients may be summed in any order.
INLINE float tree_sum(Vec x) {
  using Four = float __attribute__((vector_size(16)));
  Four parts[kLanes / 4], sum{};
  std::memcpy(parts, &x, sizeof x);
  for (const Four& part : parts) sum += part;
  return (sum[0] + sum[2]) + (sum[1] + sum[3]);
}

// The inputs are [batch, tokens, heads, ...]. `decays` is 1, or `keys` if each channel has its own.
struct Inputs {
  i64 tokens, heads, keys, values, decays;
  const float *q, *k, *v, *log_decay, *beta;
};

// A Strip is some columns of one head of one sequence.
struct Strip : Inputs {
  i64 first, column, width;  // `first` is the place of its first token in the inputs
  const float* decay;        // [tokens, decays]
  const float* upcoming = nullptr;  // a strip's worth of stored state to fetch during a step

  i64 place(i64 t) const { return first + t * heads; }
  float kept(i64 t, i64 key) const { return decay[t * decays + (decays > 1 ? key : 0)]; }
  float rate(i64 t) const { return beta ? beta[place(t)] : 1; }
  Row read(const float* x, i64 t) const { return Row::of(x + place(t) * values + column, width); }
  void write(float* x, i64 t, const Row& row) const { row.write(x + place(t) * values + column, width); }

  void read_state(const float* state, Row* rows) const {
    for (i64 i = 0; i < keys; ++i) rows[i] = Row::of(state + i * values + column, width);
  }

  void write_state(float* state, const Row* rows) const {
    for (i64 i = 0; i < keys; ++i) rows[i].write(state + i * values + column, width);
  }

  // Returns token `t`'s value, less what the state recalls for its key.
  INLINE Row error(i64 t, const Row* state) const {
    if (!beta) return read(v, t);
    const float* key = k + place(t) * keys;
    Row recalled{};
    for (i64 i = 0; i < keys; ++i) recalled = recalled.plus(kept(t, i) * key[i], state[i]);
    return read(v, t).plus(-1, recalled);
  }

  // Advances the state by token `t`, and returns its output. `after` may alias `before`.
  INLINE Row step(i64 t, const Row& error, const Row* before, Row* after) const {
    const float *query = q + place(t) * keys, *key = k + place(t) * keys;
    const Row update = error * rate(t);
    Row output{};
    for (i64 i = 0; i < keys; ++i) {
      const Row row = (before[i] * kept(t, i)).plus(key[i], update);
      after[i] = row;
      if (upcoming) EACH_VECTOR __builtin_prefetch(upcoming + i * kWidth + j * kLanes, 1, 2);
      output = output.plus(query[i], row);
    }
    return output;
  }
};

struct Gradients {
  const float* out;
  float *q, *k, *v, *log_decay, *beta;
};

// Takes the state's gradient from after token `t` to before it, and adds to the token's gradients.
INLINE void step_back(const Strip& s, i64 t, const Row& error, const Row* before, Row* d_state,
                      const Gradients& d) {
  const i64 place = s.place(t), start = place * s.keys;
  const float *query = s.q + start, *key = s.k + start;
  const Row d_output = s.read(d.out, t), update = error * s.rate(t);
  Row d_update{};
  for (i64 i = 0; i < s.keys; ++i) {
    const Row row = d_state[i].plus(query[i], d_output);
    d_state[i] = row;
    d_update = d_update.plus(key[i], row);
  }
  s.write(d.v, t, d_update * s.rate(t));
  if (s.beta) d.beta[place] += tree_sum(d_update.dot(error));

  const Row d_recalled = s.beta ? d_update * -s.rate(t) : Row{};
  const float shown = tree_sum(update.dot(d_output));
  Vec d_decay{};
  for (i64 i = 0; i < s.keys; ++i) {
    const Row faded = before[i] * s.kept(t, i), d_faded = d_state[i].plus(key[i], d_recalled);
    d.q[start + i] += tree_sum(faded.dot(d_output)) + key[i] * shown;
    d.k[start + i] += tree_sum(d_state[i].dot(update) + faded.dot(d_recalled));
    if (s.decays > 1) d.log_decay[start + i] += tree_sum(d_faded.dot(faded));
    else d_decay += d_faded.dot(faded);
    d_state[i] = d_faded * s.kept(t, i);
  }
  if (s.decays == 1) d.log_decay[place] += tree_sum(d_decay);
}

thread_local Scratch scratch;

// Calls body(sequence, head, strip, room for `rows` rows) for every strip.
template <class Body>
void each_strip(i64 threads, i64 batch, const Inputs& in, i64 rows, Body body) {
  parallel_for(threads, batch * in.heads, [=](i64 task) {
    const i64 sequence = task / in.heads, head = task % in.heads;
    float *room = scratch.floats(rows * kWidth + in.tokens * in.decays), *decay = room + rows * kWidth;
    Strip strip{in, sequence * in.tokens * in.heads + head, 0, 0, decay};
    for (i64 t = 0; t < in.tokens; ++t)
      for (i64 i = 0; i < in.decays; ++i)
        decay[t * in.decays + i] = std::exp(in.log_decay[strip.place(t) * in.decays + i]);
    for (; strip.column < in.values; strip.column += kWidth) {
      strip.width = std::min(kWidth, in.values - strip.column);
      body(sequence, head, strip, reinterpret_cast<Row*>(room));
    }
  });
}

}  // namespace

// `states` holds the initial states on entry, and the final states on return. If there are `slots`,
// they say where each sequence's states are.
static void delta_rule(i64 threads, i64 batch, i64 tokens, i64 heads, i64 keys, i64 values,
                       i64 decays, const float* q, const float* k, const float* v,
                       const float* log_decay, const float* beta, float* states, const i64* slots,
                       float* out) {
  const Inputs in{tokens, heads, keys, values, decays, q, k, v, log_decay, beta};
  each_strip(threads, batch, in, keys, [=](i64 sequence, i64 head, Strip s, Row* state) {
    float* stored = states + ((slots ? slots[sequence] : sequence) * heads + head) * keys * values;
    // A decode step waits for memory, so each strip fetches its share of the next head.
    if (tokens == 1 && head + 1 < heads) s.upcoming = stored + keys * (values + s.column);
    s.read_state(stored, state);
    for (i64 t = 0; t < tokens; ++t) s.write(out, t, s.step(t, s.error(t, state), state, state));
    s.write_state(stored, state);
  });
}
KERNEL(delta_rule);

// `d_states` holds the gradients of the final states on entry, and of the initial states on return.
// The caller zeroes the other gradients.
static void delta_rule_backward(i64 threads, i64 batch, i64 tokens, i64 heads, i64 keys, i64 values,
                                i64 decays, const float* q, const float* k, const float* v,
                                const float* log_decay, const float* beta, const float* states,
                                const float* d_out, float* d_q, float* d_k, float* d_v,
                                float* d_decay, float* d_beta, float* d_states) {
  const Inputs in{tokens, heads, keys, values, decays, q, k, v, log_decay, beta};
  const Gradients d{d_out, d_q, d_k, d_v, d_decay, d_beta};
  // A strip's room holds its state's gradient, the states of one chunk, the state at the start of
  // every chunk, and every token's error.
  const i64 chunks = ceil_div(tokens, kChunk), rows = (1 + kChunk + chunks) * keys + tokens;
  each_strip(threads, batch, in, rows, [=](i64 sequence, i64 head, const Strip s, Row* d_state) {
    Row *recent = d_state + keys, *starts = recent + kChunk * keys, *errors = starts + chunks * keys;
    const i64 stored = (sequence * heads + head) * keys * values;
    s.read_state(states + stored, recent);
    for (i64 t = 0; t < tokens; ++t) {
      if (t % kChunk == 0) std::copy_n(recent, keys, starts + t / kChunk * keys);
      s.step(t, errors[t] = s.error(t, recent), recent, recent);
    }

    s.read_state(d_states + stored, d_state);
    for (i64 chunk = chunks - 1; chunk >= 0; --chunk) {
      const i64 start = chunk * kChunk, count = std::min(kChunk, tokens - start);
      std::copy_n(starts + chunk * keys, keys, recent);
      for (i64 n = 0; n < count - 1; ++n)
        s.step(start + n, errors[start + n], recent + n * keys, recent + (n + 1) * keys);
      for (i64 n = count - 1; n >= 0; --n)
        step_back(s, start + n, errors[start + n], recent + n * keys, d_state, d);
    }
    s.write_state(d_states + stored, d_state);
  });
}
KERNEL(delta_rule_backward);

// out[b, t] = sum over lag of seen[b, t + lag] * taps[lag]. `seen` has `lags - 1` more tokens.
static void convolve(i64 threads, i64 batch, i64 tokens, i64 channels, i64 lags, const float* seen,
                     const float* taps, float* out) {
  parallel_for(threads_for(batch * tokens * channels, threads), batch * tokens, [=](i64 row) {
    const float* from = seen + (row + row / tokens * (lags - 1)) * channels;
    each_vector(channels, [&](i64 i, i64 n) {
      Vec total{};
      for (i64 at = i; at < lags * channels; at += channels)
        total = madd(load(from + at, n), load(taps + at, n), total);
      store(out + row * channels + i, total, n);
    });
  });
}
KERNEL(convolve);

// Convolves one token of each sequence, after the tail in its slot, and moves that tail on.
static void convolve_step(i64 threads, i64 batch, i64 channels, i64 lags, const float* x, i64 stride,
                          const float* taps, float* tails, const i64* slots, float* out) {
  parallel_for(threads_for(batch * channels, threads), batch, [=](i64 row) {
    float* tail = tails + slots[row] * (lags - 1) * channels;
    each_vector(channels, [&](i64 i, i64 n) {
      Vec total{};
      for (i64 lag = 0, at = i; lag < lags; ++lag, at += channels) {
        const Vec seen = load(lag < lags - 1 ? tail + at : x + row * stride + i, n);
        total = madd(seen, load(taps + at, n), total);
        if (lag) store(tail + at - channels, seen, n);
      }
      store(out + row * channels + i, total, n);
    });
  });
}
KERNEL(convolve_step);
