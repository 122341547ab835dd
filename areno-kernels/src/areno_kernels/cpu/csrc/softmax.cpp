// These kernels sample and score tokens. Both normalise through `Softmax`, so they agree.
#include "simd.h"

namespace {

constexpr i64 kBlock = 256;

// A Softmax is softmax(logits / temperature) of one row, with its mass summed block by block.
class Softmax {
 public:
  Softmax(const float* logits, i64 size, float temperature)
      : logits_(logits), size_(size), scale_(1 / temperature) {
    Vec tops = splat(-INFINITY);
    each_vector(size, [&](i64 i, i64 n) { tops = vmax(tops, load(logits + i, n, -INFINITY)); });
    for (i64 i = 0; i < kLanes; ++i) top_ = std::max(top_, tops[i]);
    double total = 0;
    running_.reserve(ceil_div(size, kBlock));
    for (i64 start = 0; start < size; start += kBlock) {
      Vec mass{};
      each_vector(std::min(kBlock, size - start),
                  [&](i64 i, i64 n) { mass += weights(start + i, n); });
      running_.push_back(total += lane_sum(mass));
    }
  }

  // Returns unnormalised probabilities, which sum to `total()` over the row.
  INLINE Vec weights(i64 at, i64 count) const {
    return vexp((load(logits_ + at, count, -INFINITY) - top_) * scale_);
  }

  double total() const { return running_.back(); }

  float logprob(i64 token) const { return (logits_[token] - top_) * scale_ - std::log(total()); }

  // Returns the first token at which the cumulative probability passes `uniform`, in [0, 1).
  i64 pick(double uniform) const {
    const double goal = uniform * total();
    const i64 block = std::upper_bound(running_.begin(), running_.end() - 1, goal) -
                      running_.begin();
    double mass = block ? running_[block - 1] : 0;
    // If rounding leaves the goal just out of reach, the block's last possible token is chosen.
    i64 token = block * kBlock;
    for (i64 i = token; i < std::min(size_, (block + 1) * kBlock) && mass <= goal; ++i) {
      const float weight = weights(i, 1)[0];
      if (weight > 0) token = i, mass += weight;
    }
    return token;
  }

 private:
  const float* logits_;
  i64 size_;
  float scale_, top_ = -INFINITY;
  std::vector<double> running_;
};

}  // namespace

static void sample(i64 threads, i64 rows, i64 vocab, const float* logits, const float* temperature,
                   const double* uniform, i64* tokens, float* logprobs) {
  parallel_for(threads, rows, [=](i64 row) {
    const Softmax softmax(logits + row * vocab, vocab, temperature[row]);
    tokens[row] = softmax.pick(uniform[row]);
    logprobs[row] = softmax.logprob(tokens[row]);
  });
}
KERNEL(sample);

static void token_logprobs(i64 threads, i64 rows, i64 vocab, const float* logits,
                           const float* temperature, const i64* tokens, float* logprobs) {
  parallel_for(threads, rows, [=](i64 row) {
    logprobs[row] = Softmax(logits + row * vocab, vocab, temperature[row]).logprob(tokens[row]);
  });
}
KERNEL(token_logprobs);

// Overwrites the logits with their gradient.
static void token_logprobs_backward(i64 threads, i64 rows, i64 vocab, float* logits,
                                    const float* temperature, const i64* tokens,
                                    const float* dlogprobs) {
  parallel_for(threads, rows, [=](i64 row) {
    float* x = logits + row * vocab;
    const Softmax softmax(x, vocab, temperature[row]);
    const float grad = dlogprobs[row] / temperature[row], factor = -grad / softmax.total();
    each_vector(vocab, [&](i64 i, i64 n) { store(x + i, softmax.weights(i, n) * factor, n); });
    x[tokens[row]] += grad;
  });
}
KERNEL(token_logprobs_backward);
