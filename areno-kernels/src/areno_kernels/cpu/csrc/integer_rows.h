// This header rotates rows of floats and rounds them to 8 bits, as areno_quant/rounding.py defines.
#pragma once

#include "simd.h"

constexpr i64 kSpan = 2048;  // a token has one scale for this many inputs
constexpr i64 kUnit = 64;    // rows are padded to a multiple of this many values
constexpr i64 kStride = 32;  // a group takes two neighbours from each of several such strides

// AVX2 sums a group's products in 16 bits. By the Cauchy-Schwarz inequality the sum fits, if the
// product of the two groups' norms does. A limit leaves room for rounding, which adds at most 2.
struct Grouping {
  i64 strides;
  float norm_limit;
};
constexpr Grouping kWeights{8, 224}, kInputs{8, 142};  // 226 * 144 < 2^15
constexpr Grouping kGradients{4, 89};  // a column of weights is not limited: 127 * sqrt(8) * 91 < 2^15

constexpr i64 padded(i64 size) { return ceil_div(size, kUnit) * kUnit; }

using Bytes = int8_t __attribute__((vector_size(kLanes)));

template <int kDistance, int... lanes>
INLINE Vec swap_lanes(Vec x, std::integer_sequence<int, lanes...>) {
  return __builtin_shufflevector(x, x, (lanes ^ kDistance)...);
}

template <int kDistance>
INLINE Vec neighbours(Vec x) {
  return swap_lanes<kDistance>(x, std::make_integer_sequence<int, kLanes>{});
}

INLINE Vec vabs(Vec x) { return (Vec)((IntVec)x & 0x7fffffff); }

// Applies the Hadamard transform's butterflies that lie within one vector.
template <int kDistance = 1>
INLINE Vec within_lanes(Vec x, i64 size) {
  if (kDistance >= size) return x;
  Vec signs;
  for (int i = 0; i < kLanes; ++i) signs[i] = i & kDistance ? -1 : 1;
  x = madd(x, signs, neighbours<kDistance>(x));
  if constexpr (2 * kDistance < kLanes) return within_lanes<2 * kDistance>(x, size);
  return x;
}

// Applies the unnormalised Hadamard transform to each `size` values of x[count], which is padded.
inline void hadamard(float* x, i64 count, i64 size) {
  for (i64 at = 0; at < count; at += kLanes) store(x + at, within_lanes(load(x + at), size));
  i64 distance = kLanes;
  for (; 4 * distance <= size; distance *= 4)
    for (float* first = x; first < x + count; first += 4 * distance)
      for (float* p = first; p < first + distance; p += kLanes) {
        const Vec a = load(p), b = load(p + distance), c = load(p + 2 * distance), d = load(p + 3 * distance);
        store(p, (a + b) + (c + d)), store(p + distance, (a - b) + (c - d));
        store(p + 2 * distance, (a + b) - (c + d)), store(p + 3 * distance, (a - b) - (c - d));
      }
  if (distance < size)
    for (float* first = x; first < x + count; first += 2 * distance)
      for (float* p = first; p < first + distance; p += kLanes) {
        const Vec a = load(p), b = load(p + distance);
        store(p, a + b), store(p + distance, a - b);
      }
}

// Writes x[count] * factors[count] to `to`, and pads that with zeros.
template <class T>
INLINE void multiplied(const T* x, const float* factors, i64 count, float* to) {
  each_vector(count, [&](i64 i, i64 n) { store(to + i, load(x + i, n) * load(factors + i, n)); });
  std::fill(to + count, to + padded(count), 0.f);
}

// Returns the largest size among x[count], or with kInPairs the largest sum of two neighbours' sizes.
// It is NaN unless every value is finite.
template <bool kInPairs>
INLINE float largest(const float* x, i64 count) {
  Vec tops[2] = {}, checks[2] = {};
  for (i64 at = 0; at < count; at += 2 * kLanes)
    for (int half = 0; half < 2; ++half) {
      const Vec size = vabs(load(x + at + half * kLanes));
      tops[half] = vmax(tops[half], kInPairs ? size + neighbours<1>(size) : size);
      checks[half] += size - size;
    }
  return lane_max(vmax(tops[0], tops[1])) + lane_sum(checks[0] + checks[1]);
}

// Returns the factor that brings x[count] within 127 of `top`, and every group within its limit.
INLINE float factor_for(const float* x, i64 count, float top, Grouping grouping) {
  if (top < 1e-30f) return 0;
  const float factor = 127 / top;
  Vec most{};
  for (i64 first = 0; first < count; first += grouping.strides * kStride)
    for (i64 lane = 0; lane < kStride; lane += kLanes) {
      Vec squares{};
      for (i64 at = first + lane; at < std::min(count, first + grouping.strides * kStride); at += kStride) {
        const Vec value = load(x + at) * factor;
        squares += value * value;
      }
      most = vmax(most, squares + neighbours<1>(squares));
    }
  return factor * std::min(1.f, grouping.norm_limit / std::sqrt(lane_max(most)));
}

// Rounds x[count] * factor to bytes, ties to even, and adds `offset` to each.
INLINE void round_to_bytes(const float* x, i64 count, float factor, int offset, int8_t* to) {
  // Adding 1.5 * 2^23 leaves the rounded integer in the low bits.
  const auto rounded = [=](i64 at) { return (IntVec)(load(x + at) * factor + 12582912.f) + offset; };
#if defined(__AVX2__) && !defined(__AVX512F__)  // GCC would narrow one lane at a time
  for (i64 at = 0; at < count; at += 32) {
    const auto low = [&](i64 i) { return (__m256i)(rounded(at + 8 * i) & 0xff); };
    const __m256i mixed = _mm256_packus_epi16(_mm256_packus_epi32(low(0), low(1)), _mm256_packus_epi32(low(2), low(3)));
    const __m256i order = _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7);
    _mm256_storeu_si256(reinterpret_cast<__m256i*>(to + at), _mm256_permutevar8x32_epi32(mixed, order));
  }
#else
  for (i64 at = 0; at < count; at += kLanes) {
    const Bytes bytes = __builtin_convertvector(rounded(at), Bytes);
    std::memcpy(to + at, &bytes, sizeof bytes);
  }
#endif
}
