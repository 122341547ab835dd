// Norms, rotations and activations: one pass over each row, and no row reads another.
#include "simd.h"

namespace {

// Waking the other threads costs about as much as this many elements.
constexpr i64 kWorthThreads = 1 << 13;

INLINE float inverse_rms(const float* x, i64 dim, float eps) {
  return 1 / std::sqrt(dot(x, x, dim) / dim + eps);
}

INLINE Vec sigmoid(Vec x) { return 1.f / (1.f + vexp(-x)); }

}  // namespace

EXPORT void rms_norm(i64 threads, i64 rows, i64 dim, float eps, const float* x,
                     const float* weight, float* y) {
#pragma omp parallel for num_threads(threads) if (rows * dim > kWorthThreads)
  for (i64 row = 0; row < rows; ++row) {
    const i64 at = row * dim;
    const float scale = inverse_rms(x + at, dim, eps);
    each_vector(dim, [&](i64 i, i64 n) {
      store(y + at + i, load(x + at + i, n) * scale * load(weight + i, n), n);
    });
  }
}

// dweight is zeroed [threads, dim], for the caller to sum.
EXPORT void rms_norm_backward(i64 threads, i64 rows, i64 dim, float eps, const float* x,
                              const float* weight, const float* dy, float* dx, float* dweight) {
#pragma omp parallel for num_threads(threads) if (rows * dim > kWorthThreads)
  for (i64 part = 0; part < threads; ++part)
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
}

// Rotates x [tokens, heads, 2 * half] by its angles; `sign` -1 undoes it, for the gradient.
EXPORT void rope(i64 threads, i64 tokens, i64 heads, i64 half, float sign, const float* x,
                 const float* cos, const float* sin, float* y) {
#pragma omp parallel for num_threads(threads) if (tokens * heads * half > kWorthThreads)
  for (i64 token = 0; token < tokens; ++token)
    for (i64 head = 0; head < heads; ++head) {
      const i64 at = (token * heads + head) * 2 * half;
      each_vector(half, [&](i64 i, i64 n) {
        const Vec c = load(cos + token * half + i, n), s = load(sin + token * half + i, n) * sign;
        const Vec low = load(x + at + i, n), high = load(x + at + half + i, n);
        store(y + at + i, low * c - high * s, n);
        store(y + at + half + i, high * c + low * s, n);
      });
    }
}

// x is [rows, 2 * dim]: the gate, then the value.
EXPORT void swiglu(i64 threads, i64 rows, i64 dim, const float* x, float* y) {
#pragma omp parallel for num_threads(threads) if (rows * dim > kWorthThreads)
  for (i64 row = 0; row < rows; ++row)
    each_vector(dim, [&](i64 i, i64 n) {
      const Vec gate = load(x + 2 * row * dim + i, n), up = load(x + (2 * row + 1) * dim + i, n);
      store(y + row * dim + i, gate * sigmoid(gate) * up, n);
    });
}

EXPORT void swiglu_backward(i64 threads, i64 rows, i64 dim, const float* x, const float* dy,
                            float* dx) {
#pragma omp parallel for num_threads(threads) if (rows * dim > kWorthThreads)
  for (i64 row = 0; row < rows; ++row)
    each_vector(dim, [&](i64 i, i64 n) {
      const i64 at = 2 * row * dim + i;
      const Vec gate = load(x + at, n), up = load(x + at + dim, n), open = sigmoid(gate);
      const Vec grad = load(dy + row * dim + i, n) * open;
      store(dx + at, grad * up * (1.f + gate * (1.f - open)), n);
      store(dx + at + dim, grad * gate, n);
    });
}
