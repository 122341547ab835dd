// This header reads a row-major matrix by columns, transposing it in registers.
//
// Each row then has its own lane, so a product with a few vectors keeps every lane busy and still
// sums in the order of `tile.h`. Weights and keys need no second layout for decoding.
#pragma once

#include "tile.h"

// Interleaves the even blocks of kBlock lanes from `a` and `b`, or the odd blocks if kOdd.
template <int kBlock, bool kOdd, int... lanes>
INLINE Vec interleave(Vec a, Vec b, std::integer_sequence<int, lanes...>) {
  return __builtin_shufflevector(
      a, b, ((lanes & kBlock ? kLanes + lanes - kBlock : lanes) + kOdd * kBlock)...);
}

template <int kBlock = 1>
INLINE void transpose(Vec (&square)[kLanes]) {
  constexpr std::make_integer_sequence<int, kLanes> lanes;
#pragma GCC unroll 16
  for (int i = 0; i < kLanes; ++i) {
    if (i & kBlock) continue;
    const Vec a = square[i], b = square[i + kBlock];
    square[i] = interleave<kBlock, false>(a, b, lanes);
    square[i + kBlock] = interleave<kBlock, true>(a, b, lanes);
  }
  if constexpr (2 * kBlock < kLanes) transpose<2 * kBlock>(square);
}

// A Panel points to kLanes rows of a matrix, one for each lane.
template <class T>
struct Panel {
  static constexpr i64 kStep = sizeof(Vec) / sizeof(T);
  const T* rows[kLanes];

  Panel() = default;
  // Lanes past `count` repeat the last row.
  Panel(const T* first, i64 stride, i64 count) {
    for (i64 i = 0; i < kLanes; ++i) rows[i] = first + std::min(i, count - 1) * stride;
  }

  // Calls body(column, its values) for the kStep columns from `first`, in order.
  template <class Body>
  INLINE void read_step(i64 first, Body body) const {
    Vec square[kLanes];
#pragma GCC unroll 16
    for (int i = 0; i < kLanes; ++i) std::memcpy(square + i, rows[i] + first, sizeof(Vec));
    transpose(square);
#pragma GCC unroll 16
    for (int i = 0; i < kLanes; ++i) {
      if constexpr (std::is_same_v<T, float>) {
        body(first + i, square[i]);
      } else {  // each 32-bit lane holds two bf16 columns
        body(first + 2 * i, (Vec)((IntVec)square[i] << 16));
        body(first + 2 * i + 1, (Vec)((IntVec)square[i] & -65536));
      }
    }
  }

  Vec column(i64 index) const {
    Vec values{};
    for (i64 i = 0; i < kLanes; ++i) values[i] = rows[i][index];
    return values;
  }
};

constexpr i64 kFewestRows = 8;

// Computes y[R, kLanes] = x[R, depth] @ the panel's rows.T. Each step prefetches from `ahead` as
// many bytes as it reads.
template <int R, bool kPairs, class T>
void rows_across(i64 depth, In x, const Panel<T>& panel, Out y, const char* ahead) {
  Vec sums[R] = {};
  const auto add = [&](i64 k, Vec values) __attribute__((always_inline)) {
#pragma GCC unroll 8
    for (int r = 0; r < R; ++r) sums[r] = madd_as<kPairs>(splat(x[r][k]), values, sums[r]);
  };
  i64 k = 0;
  for (; k + panel.kStep <= depth; k += panel.kStep) {
    if (ahead)
#pragma GCC unroll 16
      for (i64 bytes = 0; bytes < kLanes * i64(sizeof(Vec)); bytes += 64, ahead += 64)
        __builtin_prefetch(ahead, 0, 2);  // into L2, which can wait for more lines than L1
    panel.read_step(k, add);
  }
  for (; k < depth; ++k) add(k, panel.column(k));
#pragma GCC unroll 8
  for (int r = 0; r < R; ++r) store(y[r], sums[r]);
}

template <bool kPairs, class T, int... heights>
constexpr auto every_height(std::integer_sequence<int, heights...>) {
  return std::array{rows_across<heights + 1, kPairs, T>...};
}

template <bool kPairs = false, class T>
INLINE void across(i64 rows, i64 depth, In x, const Panel<T>& panel, Out y, const void* ahead) {
  static constexpr auto by_rows =
      every_height<kPairs, T>(std::make_integer_sequence<int, kFewestRows>{});
  by_rows[rows - 1](depth, x, panel, y, static_cast<const char*>(ahead));
}
