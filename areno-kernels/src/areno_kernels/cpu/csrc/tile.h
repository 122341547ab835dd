// This header defines the register tile behind every matrix product, including attention's.
//
// Each output is one chain of multiply-adds in the order of the shared dimension. So the result is
// bitwise the same for any tile size, any blocking, and whichever operand fills the lanes.
#pragma once

#include <array>

#include "pairs.h"

constexpr i64 kTileRows = kLanes == 16 ? 8 : 6;  // AVX-512 has twice the registers
constexpr i64 kTileCols = 2 * kLanes;

// A Strided is a matrix with any strides.
template <class T>
struct Strided {
  const T* data;
  i64 row_stride, col_stride;
  Strided from(i64 row, i64 col) const {
    return {data + row * row_stride + col * col_stride, row_stride, col_stride};
  }
};
using View = Strided<float>;

// A Rows is a matrix whose rows are contiguous.
template <class T>
struct Rows {
  T* data;
  i64 stride;

  T* operator[](i64 row) const { return data + row * stride; }
  Rows from(i64 row, i64 col) const { return {data + row * stride + col, stride}; }
};
using In = Rows<const float>;
using Out = Rows<float>;

// A Prefetch names memory to pull into the cache while a tile computes, `step` bytes per iteration.
struct Prefetch {
  const void* next = nullptr;
  i64 step = 0;

  void skip(i64 turns) { next = static_cast<const char*>(next) + turns * step; }
};

// c[R, V vectors] (+)= a[R, depth] @ b[depth, V vectors]; the last vector has `tail` lanes.
// With kPairs, each element of `a` and `b` is a pair of bf16 values.
template <int R, int V, bool Partial, bool Fetch, bool kPairs>
void tile(i64 depth, View a, In b, Out c, bool add, i64 tail, Prefetch ahead) {
  const i64 lanes = Partial ? tail : kLanes;
  Vec sums[R][V];
#pragma GCC unroll 8
  for (int r = 0; r < R; ++r)
#pragma GCC unroll 3
    for (int v = 0; v < V; ++v) sums[r][v] = add ? load(c[r] + v * kLanes, lanes) : Vec{};
#pragma GCC unroll 2
  for (i64 k = 0; k < depth; ++k, a.data += a.col_stride, b.data += b.stride) {
    if (Fetch) __builtin_prefetch(ahead.next, 0, 2), ahead.skip(1);
    Vec right[V];
#pragma GCC unroll 3
    for (int v = 0; v < V; ++v) right[v] = load(b.data + v * kLanes, lanes);
#pragma GCC unroll 8
    for (int r = 0; r < R; ++r) {
      const Vec left = splat(a.data[r * a.row_stride]);
#pragma GCC unroll 3
      for (int v = 0; v < V; ++v) sums[r][v] = madd_as<kPairs>(left, right[v], sums[r][v]);
    }
  }
#pragma GCC unroll 8
  for (int r = 0; r < R; ++r)
#pragma GCC unroll 3
    for (int v = 0; v < V; ++v) store(c[r] + v * kLanes, sums[r][v], lanes);
}

template <int V, bool Partial, bool Fetch, bool kPairs, int... heights>
constexpr auto tiles(std::integer_sequence<int, heights...>) {
  return std::array{tile<heights + 1, V, Partial, Fetch, kPairs>...};
}

template <int V, bool Partial, bool Fetch, bool kPairs>
INLINE void column_of_tiles(i64 rows, i64 depth, View a, In b, Out c, bool add, i64 tail,
                            Prefetch ahead) {
  static constexpr auto by_height =
      tiles<V, Partial, Fetch, kPairs>(std::make_integer_sequence<int, kTileRows>{});
  for (i64 row = 0; row < rows; row += kTileRows)
    by_height[std::min(kTileRows, rows - row) - 1](depth, a.from(row, 0), b, c.from(row, 0), add,
                                                   tail, ahead);
}

// c[rows, cols] (+)= a[rows, depth] @ b[depth, cols], on one thread, for operands in the cache.
template <bool Fetch = false, bool kPairs = false>
void multiply(i64 rows, i64 cols, i64 depth, View a, In b, Out c, bool add, Prefetch ahead = {}) {
  for (i64 col = 0; col < cols;) {
    const i64 left = cols - col;
    const In right = b.from(0, col);
    const Out out = c.from(0, col);
    if (left >= kTileCols)
      column_of_tiles<2, false, Fetch, kPairs>(rows, depth, a, right, out, add, left, ahead);
    else if (left >= kLanes)
      column_of_tiles<1, false, Fetch, kPairs>(rows, depth, a, right, out, add, left, ahead);
    else
      column_of_tiles<1, true, Fetch, kPairs>(rows, depth, a, right, out, add, left, ahead);
    col += left >= kTileCols ? kTileCols : kLanes;
  }
}
