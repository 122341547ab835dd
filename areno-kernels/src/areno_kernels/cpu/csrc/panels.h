// This header multiplies by a matrix that is packed into panels, one cache-sized block at a time.
#pragma once

#include "columns.h"

// A packed panel is as wide as the registers allow, which takes the fewest loads for each product.
constexpr int kPanelVectors = kLanes == 16 ? 3 : 2;
constexpr i64 kPanelCols = kPanelVectors * kLanes;
constexpr i64 kDepthBlock = 640;  // a strip of kTileRows rows stays in L1
constexpr i64 kTaskWidth = kLanes == 16 ? 144 : 96;  // a task's packed block stays in L2

inline thread_local Scratch own_scratch, rounded_a;

// Lays b[depth, cols] out as panels [cols / kPanelCols, depth, kPanelCols]. With kPairs, a
// row of a bf16 `b` stands for two: itself, and the one half a stride later.
template <bool kPairs, bool Fetch = true, class T>
void pack_panels(i64 depth, i64 cols, Strided<T> b, float* panels) {
  if (b.col_stride != 1) {
    for (i64 col = 0; col < cols; col += kLanes) {
      const Panel<T> panel(b.from(0, col).data, b.col_stride, cols - col);
      const Out to{panels + col / kPanelCols * kPanelCols * depth + col % kPanelCols, kPanelCols};
      i64 k = 0;
      for (; k + panel.kStep <= depth; k += panel.kStep) {
        if (Fetch)
          for (const T* row : panel.rows) __builtin_prefetch(row + kLanes * b.col_stride + k, 0, 2);
        panel.read_step(k, [&](i64 at, Vec values) { store(to[at], values); });
      }
      for (; k < depth; ++k) store(to[k], panel.column(k));
    }
    return;
  }
  for (i64 k = 0; k < depth; ++k) {
    const T* row = b.from(k, 0).data;
    each_vector(cols, [&](i64 col, i64 n) {
      __builtin_prefetch(row + 8 * b.row_stride + col);
      const i64 within = col % kPanelCols;
      float* to = panels + (col - within) * depth + k * kPanelCols + within;
      if constexpr (kPairs && std::is_same_v<T, Bf16>) {
        __builtin_prefetch(row + 8 * b.row_stride + b.row_stride / 2 + col);
        store(to, paired(row + col, row + b.row_stride / 2 + col, n));
      } else {
        store(to, load(row + col, n));
      }
    });
  }
}

// Multiplies at most kTileRows rows, row-major or a packed strip, by one panel. A whole tile is
// compiled with its strides as constants.
template <bool kPairs>
__attribute__((flatten)) void multiply_panel(i64 rows, i64 cols, i64 depth, View a,
                                             const float* panel, Out c, bool add, Prefetch ahead) {
  const In b{panel, kPanelCols};
  const auto whole_tile = [&](View left) {
    tile<kTileRows, kPanelVectors, false, true, kPairs>(depth, left, b, c, add, cols, ahead);
  };
  if (rows < kTileRows || cols < kPanelCols) multiply<true, kPairs>(rows, cols, depth, a, b, c, add, ahead);
  else if (a.col_stride == 1) whole_tile({a.data, a.row_stride, 1});
  else whole_tile({a.data, 1, kTileRows});
}

// Returns the size of equal blocks, none larger than `most`, that cover `depth`.
inline i64 depth_block(i64 depth, i64 most = kDepthBlock) {
  return ceil_div(depth, 32 * ceil_div(depth, most)) * 32;
}

// Returns the edges of slices of [0, size), in multiples of `unit`. The slices narrow towards the
// end, so that the threads finish together.
inline std::vector<i64> slice_edges(i64 size, i64 unit, i64 threads) {
  std::vector<i64> edges{0};
  for (i64 at = 0; at < size; edges.push_back(std::min(at, size)))
    at += std::clamp((size - at) / (2 * threads) / unit * unit, unit, kTaskWidth);
  return edges;
}

// Prefetches a tile of the output, since its stores would otherwise stall the next tile.
INLINE void fetch_for_writing(Out tile) {
  for (i64 row = 0; row < kTileRows; ++row)
    for (i64 col = 0; col < kPanelCols; col += 16) __builtin_prefetch(tile[row] + col, 1);
}

// Computes c (+)= a @ b for a row-major `a`. Each task packs a slice of b, and multiplies all of
// `a` by that slice. `Right` is any matrix that has a `pack_panels`.
template <bool kPairs, class Right>
void by_columns(i64 threads, i64 rows, i64 cols, i64 depth, View a, Right b, Out c, bool add) {
  const std::vector<i64> edges = slice_edges(cols, kPanelCols, threads);
  const i64 slices = edges.size() - 1, block = depth_block(depth);
  // With more threads than slices, the rows are split among the threads too.
  const i64 bands = ceil_div(threads, slices), band = ceil_div(rows, bands * kTileRows) * kTileRows;
  parallel_for<Schedule::kDynamic>(threads, slices * bands, [=, &edges](i64 task) {
    const i64 col = edges[task / bands], width = edges[task / bands + 1] - col;
    const i64 first = task % bands * band, end = std::min(rows, first + band);
    float* panels = own_scratch.floats(block * kTaskWidth);
    const i64 share = block == depth ? ceil_div(kTileRows, ceil_div(width, kPanelCols)) : 1;
    for (i64 k = 0; k < depth; k += block) {
      const i64 run = std::min(block, depth - k);
      pack_panels<kPairs>(run, width, b.from(k, col), panels);
      for (i64 row = first; row < end; row += kTileRows)
        for (i64 j = 0; j < width; j += kPanelCols) {
          fetch_for_writing(c.from(row, col + j));
          // Each tile of a strip prefetches its share of the next strip.
          const Prefetch ahead{a.from(row + kTileRows + j / kPanelCols * share, k).data, 4 * share};
          multiply_panel<kPairs>(std::min(kTileRows, end - row), std::min(kPanelCols, width - j), run,
                                 a.from(row, k), panels + j * run, c.from(row, col + j),
                                 add || k > 0, ahead);
        }
    }
  });
}

// Rounds the rows of x[rows, depth] to bf16, and returns them as pairs [rows, depth / 2].
inline View paired_along_rows(i64 threads, i64 rows, i64 depth, View x, Scratch& scratch) {
  float* pairs = scratch.floats(rows * depth / 2);
  parallel_for(rows > kFewestRows ? threads : 1, rows, [=](i64 row) {
    Bf16* to = reinterpret_cast<Bf16*>(pairs) + row * depth;
    each_vector(depth, [&](i64 k, i64 n) { store(to + k, load(x.from(row, k).data, n), n); });
  });
  return {pairs, depth / 2, 1};
}
