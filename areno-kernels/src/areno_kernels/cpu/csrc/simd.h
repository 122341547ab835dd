// This header gives every instruction set one vector type. The build turns floating-point
// contraction off, so the code rounds exactly as written, which makes the kernels batch-invariant.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <vector>

#if defined(__AVX2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#include "program.h"
#include "threads.h"

#define INLINE inline __attribute__((always_inline))

using i64 = int64_t;

#if defined(__AVX512F__)
constexpr i64 kLanes = 16;
#elif defined(__AVX2__)
constexpr i64 kLanes = 8;
#else
constexpr i64 kLanes = 4;
#endif

using Vec = float __attribute__((vector_size(4 * kLanes)));
using IntVec = int32_t __attribute__((vector_size(4 * kLanes)));

// Returns a * b + c, with a single rounding where the hardware has FMA.
INLINE Vec madd(Vec a, Vec b, Vec c) {
#if defined(__AVX512F__)
  return _mm512_fmadd_ps(a, b, c);
#elif defined(__AVX2__)
  return _mm256_fmadd_ps(a, b, c);
#elif defined(__aarch64__)
  return vfmaq_f32(c, a, b);
#else
  return a * b + c;
#endif
}

INLINE Vec splat(float x) { return x - Vec{}; }
INLINE Vec vmax(Vec a, Vec b) { return a > b ? a : b; }

INLINE Vec vsqrt(Vec x) {
  for (i64 i = 0; i < kLanes; ++i) x[i] = __builtin_sqrtf(x[i]);
  return x;
}

// Reads `count` floats, at most one vector; the other lanes hold `fill`.
INLINE Vec load(const float* from, i64 count = kLanes, float fill = 0) {
  Vec x;
  if (count >= kLanes) {
    std::memcpy(&x, from, sizeof x);
    return x;
  }
  float lanes[kLanes];
  for (i64 i = 0; i < kLanes; ++i) lanes[i] = i < count ? from[i] : fill;
  std::memcpy(&x, lanes, sizeof x);
  return x;
}

// A Bf16 is the top half of a float. Widening it is exact, so a weight's storage changes no result.
struct Bf16 {
  uint16_t bits;
  operator float() const {
    const uint32_t wide = uint32_t(bits) << 16;
    float value;
    std::memcpy(&value, &wide, sizeof value);
    return value;
  }
};

INLINE Vec load(const Bf16* from, i64 count = kLanes) {
  uint16_t __attribute__((vector_size(2 * kLanes))) narrow{};
  if (count >= kLanes) std::memcpy(&narrow, from, sizeof narrow);
  else std::memcpy(&narrow, from, count * sizeof(Bf16));
#if defined(__AVX512F__)  // GCC would widen each half by itself
  return (Vec)((IntVec)_mm512_cvtepu16_epi32((__m256i)narrow) << 16);
#elif defined(__AVX2__)
  return (Vec)((IntVec)_mm256_cvtepu16_epi32((__m128i)narrow) << 16);
#else
  return (Vec)(__builtin_convertvector(narrow, IntVec) << 16);
#endif
}

INLINE void store(float* to, Vec x, i64 count = kLanes) {
  if (count >= kLanes) {
    std::memcpy(to, &x, sizeof x);
    return;
  }
  for (i64 i = 0; i < count; ++i) to[i] = x[i];
}

// Calls body(offset, count) over [0, size): whole vectors, then the rest.
template <class Body>
INLINE void each_vector(i64 size, Body body) {
  i64 at = 0;
  for (; at + kLanes <= size; at += kLanes) body(at, kLanes);
  if (at < size) body(at, size - at);
}

INLINE float lane_sum(Vec x) {
  float total = 0;
  for (i64 i = 0; i < kLanes; ++i) total += x[i];
  return total;
}

INLINE float lane_max(Vec x) {
  float top = x[0];
  for (i64 i = 1; i < kLanes; ++i) top = std::max(top, x[i]);
  return top;
}

INLINE float dot(const float* a, const float* b, i64 size) {
  Vec total{};
  each_vector(size, [&](i64 i, i64 n) { total = madd(load(a + i, n), load(b + i, n), total); });
  return lane_sum(total);
}

// Computes e^x = 2^n * e^r with |r| <= ln(2) / 2, and e^r by its Taylor series.
// The result is exactly 0 below -87, so a masked score adds nothing to a sum.
INLINE Vec vexp(Vec x) {
  const Vec shift = splat(12582912.f);  // 1.5 * 2^23: adding it rounds to an integer
  const Vec clamped = x > 88.f ? splat(88.f) : x;
  const Vec shifted = madd(clamped, splat(1.44269504f), shift);
  const Vec n = shifted - shift;
  const Vec r = madd(n, splat(2.12194440e-4f), madd(n, splat(-0.693359375f), clamped));
  Vec series = splat(1.f / 5040);
  for (float term : {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 0.5f, 1.f, 1.f})
    series = madd(series, r, splat(term));
  const Vec power = (Vec)((((IntVec)shifted + 127) & 0xff) << 23);
  return x < -87.f ? Vec{} : series * power;
}

// Soft-caps scores that will be multiplied by `scale`, so that the product is cap * tanh(x / cap).
INLINE Vec soft_capped(Vec scores, float scale, float cap) {
  const Vec x = scores * (scale / cap), size = x < 0.f ? -x : x, square = x * x;
  const Vec decay = vexp(size * -2.f), large = (1.f - decay) / (1.f + decay);
  Vec series = splat(62.f / 2835);  // near zero, 1 - decay would lose digits
  for (float term : {-17.f / 315, 2.f / 15, -1.f / 3, 1.f}) series = madd(series, square, splat(term));
  return (size < 0.25f ? x * series : x < 0.f ? -large : large) * (cap / scale);
}

// Returns a sink's weight in a softmax whose greatest score is `top`, before `scale`.
INLINE float sink_weight(float sink, float top, float scale) {
  return vexp(madd(splat(top), splat(-scale), splat(sink)))[0];
}

constexpr i64 ceil_div(i64 a, i64 b) { return (a + b - 1) / b; }

// Waking the other threads costs about as much as processing 8,192 elements.
constexpr i64 threads_for(i64 elements, i64 threads) { return elements > 1 << 13 ? threads : 1; }

// A Scratch is working memory that a thread keeps between calls, aligned to a cache line.
class Scratch {
 public:
  float* floats(i64 count) {
    if (i64(lines_.size()) * 16 < count) lines_.resize(ceil_div(count, 16));
    return reinterpret_cast<float*>(lines_.data());
  }

 private:
  struct alignas(64) Line {
    float values[16];
  };
  std::vector<Line> lines_;
};
