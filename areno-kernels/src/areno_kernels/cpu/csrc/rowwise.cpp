// These kernels (norms, RoPE, activations) make one pass over each row, and no row reads another.
#include "simd.h"

namespace {

INLINE float inverse_rms(const float* x, i64 dim, float eps) {
  return 1 / std::sqrt(dot(x, x, dim) / dim + eps);
}

// Both activations are x * sigmoid(inner(x)): SiLU, and GELU's tanh form.
struct Activation {
  static constexpr float kGain = 1.59576912f, kCubic = 0.044715f;  // 2 * sqrt(2 / pi)
  bool is_gelu;

  // The sigmoid is 1 / (1 + odds). Its complement is odds * sigmoid, which avoids cancellation.
  INLINE Vec odds(Vec x) const { return vexp(is_gelu ? -kGain * (x + kCubic * x * x * x) : -x); }
  INLINE Vec inner_slope(Vec x) const {
    return is_gelu ? kGain * (1.f + 3 * kCubic * x * x) : splat(1);
  }
};

INLINE void normalise(i64 dim, float eps, const float* x, const float* weight, float* y) {
  const float scale = inverse_rms(x, dim, eps);
  each_vector(dim, [&](i64 i, i64 n) { store(y + i, load(x + i, n) * scale * load(weight + i, n), n); });
}

}  // namespace

// Where a kernel takes two strides, x is [tokens, heads, dim] and may be a slice of a wider tensor.

static void rms_norm(i64 threads, i64 tokens, i64 heads, i64 dim, const float* x, i64 token_stride,
                     i64 head_stride, float eps, const float* weight, float* y) {
  parallel_for(threads_for(tokens * heads * dim, threads), tokens, [=](i64 token) {
    for (i64 head = 0; head < heads; ++head)
      normalise(dim, eps, x + token * token_stride + head * head_stride, weight,
                y + (token * heads + head) * dim);
  });
}
KERNEL(rms_norm);

static void add_rms_norm(i64 threads, i64 rows, i64 dim, float eps, const float* a, const float* b,
                         const float* weight, float* sum, float* y) {
  parallel_for(threads_for(rows * dim, threads), rows, [=](i64 row) {
    for (i64 at = row * dim; at < (row + 1) * dim; ++at) sum[at] = a[at] + b[at];
    normalise(dim, eps, sum + row * dim, weight, y + row * dim);
  });
}
KERNEL(add_rms_norm);

// Computes sum = a + b. If `b_stride` is 0, b is one row that is added to every row of a.
static void add(i64, i64 rows, i64 dim, const float* a, const float* b, i64 b_stride, float* sum) {
  for (i64 row = 0; row < rows; ++row)
    for (i64 i = 0; i < dim; ++i) sum[row * dim + i] = a[row * dim + i] + b[row * b_stride + i];
}
KERNEL(add);

// dweight is [threads, dim]. The caller zeroes it, and sums it over threads.
static void rms_norm_backward(i64 threads, i64 rows, i64 dim, float eps, const float* x,
                              const float* weight, const float* dy, float* dx, float* dweight) {
  parallel_for(threads_for(rows * dim, threads), threads, [=](i64 part) {
    for (i64 row = rows * part / threads; row < rows * (part + 1) / threads; ++row) {
      const i64 at = row * dim;
      const float scale = inverse_rms(x + at, dim, eps);
      Vec along{};
      each_vector(dim, [&](i64 i, i64 n) {
        const Vec grad = load(dy + at + i, n) * load(x + at + i, n) * scale;
        along = madd(grad, load(weight + i, n), along);
        store(dweight + part * dim + i, load(dweight + part * dim + i, n) + grad, n);
      });
      const float pull = lane_sum(along) / dim * scale;
      each_vector(dim, [&](i64 i, i64 n) {
        const Vec direct = load(dy + at + i, n) * load(weight + i, n);
        store(dx + at + i, (direct - load(x + at + i, n) * pull) * scale, n);
      });
    }
  });
}
KERNEL(rms_norm_backward);

// A `sign` of -1 applies the inverse rotation, which the backward pass needs.
static void rope(i64 threads, i64 tokens, i64 heads, i64 dim, const float* x, i64 token_stride,
                 i64 head_stride, float sign, const float* cos, const float* sin, float* y) {
  const i64 half = dim / 2;
  parallel_for(threads_for(tokens * heads * half, threads), tokens, [=](i64 token) {
    for (i64 head = 0; head < heads; ++head) {
      const float* from = x + token * token_stride + head * head_stride;
      float* to = y + (token * heads + head) * dim;
      each_vector(half, [&](i64 i, i64 n) {
        const Vec c = load(cos + token * half + i, n), s = load(sin + token * half + i, n) * sign;
        const Vec low = load(from + i, n), high = load(from + half + i, n);
        store(to + i, low * c - high * s, n);
        store(to + half + i, high * c + low * s, n);
      });
    }
  });
}
KERNEL(rope);

// Computes the sigmoid of x[rows, dim], or with `is_weighted` the activation. x may be a slice.
static void activate(i64 threads, i64 rows, i64 dim, i64 stride, bool is_weighted, bool is_gelu, const float* x, float* y) {
  const Activation activation{is_gelu};
  parallel_for(threads_for(rows * dim, threads), rows, [=](i64 row) {
    each_vector(dim, [&](i64 i, i64 n) {
      const Vec value = load(x + row * stride + i, n);
      store(y + row * dim + i, (is_weighted ? value : splat(1)) / (1.f + activation.odds(value)), n);
    });
  });
}
KERNEL(activate);

// x is [rows, 2 * dim]: the gate, then the value.
static void gated(i64 threads, i64 rows, i64 dim, bool is_gelu, const float* x, float* y) {
  const Activation activation{is_gelu};
  parallel_for(threads_for(rows * dim, threads), rows, [=](i64 row) {
    each_vector(dim, [&](i64 i, i64 n) {
      const Vec gate = load(x + 2 * row * dim + i, n), up = load(x + (2 * row + 1) * dim + i, n);
      store(y + row * dim + i, gate / (1.f + activation.odds(gate)) * up, n);
    });
  });
}
KERNEL(gated);

static void gated_backward(i64 threads, i64 rows, i64 dim, bool is_gelu, const float* x,
                           const float* dy, float* dx) {
  const Activation activation{is_gelu};
  parallel_for(threads_for(rows * dim, threads), rows, [=](i64 row) {
    each_vector(dim, [&](i64 i, i64 n) {
      const i64 at = 2 * row * dim + i;
      const Vec gate = load(x + at, n), up = load(x + at + dim, n);
      const Vec odds = activation.odds(gate), open = 1.f / (1.f + odds);
      const Vec grad = load(dy + row * dim + i, n) * open;
      store(dx + at, grad * up * (1.f + gate * (odds * open) * activation.inner_slope(gate)), n);
      store(dx + at + dim, grad * gate, n);
    });
  });
}
KERNEL(gated_backward);
