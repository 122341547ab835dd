// These kernels are threaded matrix products. Weights are packed one cache-sized block at a time,
// as they are read, so sampling and training share one copy and an update has nothing to repack.
//
// Each thread takes the next slice of the weights when it is free, as cores often differ in speed.
#include "columns.h"

namespace {

// A packed panel is as wide as the registers allow, which takes the fewest loads for each product.
constexpr int kPanelVectors = kLanes == 16 ? 3 : 2;
constexpr i64 kPanelCols = kPanelVectors * kLanes;
constexpr i64 kDepthBlock = 640;  // a strip of kTileRows rows stays in L1
constexpr i64 kPanelDepth = 192;  // with few rows, a panel stays near L1 instead
constexpr i64 kTaskWidth = kLanes == 16 ? 144 : 96;  // a task's packed block stays in L2
constexpr i64 kShallowDepth = 32; // up to this depth, moving the output takes most of the time
constexpr i64 kFewRows = 128;     // up to this many rows, loading weights takes much of the time

thread_local Scratch own_scratch, shared_scratch, rounded_a, rounded_b;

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

// Packs all of b[depth, cols] on every thread, and returns the panels, which they then share.
template <bool kPairs, class T>
const float* packed_together(i64 threads, i64 depth, i64 cols, Strided<T> b) {
  float* panels = shared_scratch.floats(depth * ceil_div(cols, kPanelCols) * kPanelCols);
  parallel_for<Schedule::kDynamic>(threads, ceil_div(cols, kTaskWidth), [=](i64 task) {
    const i64 col = task * kTaskWidth;
    pack_panels<kPairs>(depth, std::min(kTaskWidth, cols - col), b.from(0, col), panels + col * depth);
  });
  return panels;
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
i64 depth_block(i64 depth, i64 most = kDepthBlock) {
  return ceil_div(depth, 32 * ceil_div(depth, most)) * 32;
}

// Returns the edges of slices of [0, size), in multiples of `unit`. The slices narrow towards the
// end, so that the threads finish together.
std::vector<i64> slice_edges(i64 size, i64 unit, i64 threads) {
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
// `a` by that slice.
template <bool kPairs, class T>
void by_columns(i64 threads, i64 rows, i64 cols, i64 depth, View a, Strided<T> b, Out c, bool add) {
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

// Computes c (+)= a @ b for a small depth, such as LoRA's rank. Moving c is then all the work, so b
// is packed whole, and each task runs along a few rows of c from end to end.
template <bool kPairs, class T>
void shallow(i64 threads, i64 rows, i64 cols, i64 depth, View a, Strided<T> b, Out c, bool add) {
  const float* panels = packed_together<kPairs>(threads, depth, cols, b);
  parallel_for<Schedule::kShrinking>(threads, ceil_div(rows, kTileRows), [=](i64 task) {
    const i64 row = task * kTileRows;
    for (i64 col = 0; col < cols; col += kPanelCols) {
      fetch_for_writing(c.from(row, col + 2 * kPanelCols));
      multiply_panel<kPairs>(std::min(kTileRows, rows - row), std::min(kPanelCols, cols - col), depth,
                             a.from(row, 0), panels + col * depth, c.from(row, col), add, {panels});
    }
  });
}

// Lays a column-major a[rows, depth] out as strips [rows / kTileRows, depth, kTileRows].
void pack_strips(i64 rows, i64 depth, View a, float* strips) {
  for (i64 k = 0; k < depth; ++k)
    for (i64 row = 0; row < rows; row += kTileRows) {
      __builtin_prefetch(a.from(row, k + 8).data);
      float* to = strips + row * depth + k * kTileRows;
      if (row + kTileRows <= rows)
        std::memcpy(to, a.from(row, k).data, 4 * kTileRows);
      else
        std::memcpy(to, a.from(row, k).data, 4 * (rows - row));
    }
}

// Computes c (+)= a @ b for a column-major `a`, as in a weight's gradient. The threads pack b
// together. Then each task packs a slice of `a`, and multiplies that slice by all of b.
template <bool kPairs, class T>
void by_rows(i64 threads, i64 rows, i64 cols, i64 depth, View a, Strided<T> b, Out c, bool add) {
  const std::vector<i64> edges = slice_edges(rows, kTileRows, threads);
  const i64 slices = edges.size() - 1, block = depth_block(depth);
  for (i64 k = 0; k < depth; k += block) {
    const i64 run = std::min(block, depth - k);
    const float* panels = packed_together<kPairs>(threads, run, cols, b.from(k, 0));
    parallel_for<Schedule::kDynamic>(threads, slices, [=, &edges](i64 task) {
      const i64 first = edges[task], height = edges[task + 1] - first;
      float* strips = own_scratch.floats(block * kTaskWidth);
      pack_strips(height, run, a.from(first, k), strips);
      const i64 step = ceil_div(4 * kPanelCols, ceil_div(height, kTileRows));
      for (i64 col = 0; col < cols; col += kPanelCols) {
        Prefetch ahead{panels + (col + kPanelCols) * run, step};
        for (i64 row = 0; row < height; row += kTileRows, ahead.skip(run)) {
          const Out out = c.from(first + row, col);
          for (i64 r = 0; r < kTileRows; ++r)
            for (i64 j = 0; j < kPanelCols; j += 16) __builtin_prefetch(out[r] + kPanelCols + j, 1, 2);
          multiply_panel<kPairs>(std::min(kTileRows, height - row), std::min(kPanelCols, cols - col), run,
                                 {strips + row * run, 1, kTileRows}, panels + col * run, out,
                                 add || k > 0, ahead);
        }
      }
    });
  }
}

// Computes y = x @ w.T for a few rows of x. While one panel of w is used, the next is prefetched.
template <bool kPairs, class T>
void streamed(i64 threads, i64 rows, i64 cols, i64 depth, View x, const T* w, Out y) {
  const i64 block = depth_block(depth, kPanelDepth);
  const i64 step = ceil_div(sizeof(T) * kPanelCols, ceil_div(rows, kTileRows));
  parallel_for<Schedule::kShrinking>(threads, ceil_div(cols, kPanelCols), [=](i64 task) {
    const i64 col = task * kPanelCols, width = std::min(kPanelCols, cols - col);
    float* panel = own_scratch.floats(block * kPanelCols);
    Prefetch ahead{w + (col + kPanelCols) * depth, step};
    for (i64 row = 0; row < rows; row += kTileRows) fetch_for_writing(y.from(row, col));
    for (i64 k = 0; k < depth; k += block) {
      const i64 run = std::min(block, depth - k);
      pack_panels<kPairs, false>(run, width, Strided<T>{w + col * depth + k, 1, depth}, panel);
      for (i64 row = 0; row < rows; row += kTileRows, ahead.skip(run))
        multiply_panel<kPairs>(std::min(kTileRows, rows - row), width, run, x.from(row, k),
                               panel, y.from(row, col), k > 0, ahead);
    }
  });
}

// Returns whether `rows` fit one panel and nearly fill its vectors, and whole tiles fill a task.
constexpr bool fills_lanes(i64 rows) {
  const i64 lanes = ceil_div(rows, kLanes) * kLanes;
  return kLanes % kTileRows == 0 && lanes <= kPanelCols && 5 * rows >= 4 * lanes;
}

// Computes y = x @ w.T for rows of x that fill the lanes. Here x is the packed operand, so w is
// read as it lies, at an even pace. Its elements must be 32 bits, which a load can broadcast.
template <bool kPairs>
void swapped(i64 threads, i64 rows, i64 cols, i64 depth, View x, const float* w, Out y) {
  float* packed = shared_scratch.floats(depth * kPanelCols);
  pack_panels<kPairs, false>(depth, rows, View{x.data, 1, x.row_stride}, packed);
  const i64 lanes = ceil_div(rows, kLanes) * kLanes;
  parallel_for<Schedule::kShrinking>(threads, ceil_div(cols, kLanes), [=](i64 task) {
    const i64 col = task * kLanes, width = std::min(kLanes, cols - col);
    alignas(64) float sums[kLanes * kPanelCols];
    for (i64 j = 0; j < width; j += kTileRows) {
      const Prefetch ahead{w + (col + j + kLanes) * depth, 4 * kTileRows};
      const View left{w + (col + j) * depth, depth, 1};
      multiply_panel<kPairs>(std::min(kTileRows, width - j), lanes, depth, left, packed,
                             {sums + j * kPanelCols, kPanelCols}, false, ahead);
    }
    for (i64 first = 0; first < rows; first += kLanes)
      Panel<float>(sums, kPanelCols, width).read_step(first, [&](i64 row, Vec values) {
        if (row < rows) store(y[row] + col, values, width);
      });
  });
}

// Computes y = x @ w.T for at most kFewestRows rows. Reading w is then all the work, so w is never
// packed. The threads take panels in turn, so that their last prefetches reach into the next matrix
// in memory.
template <bool kPairs, class T>
void transposed(i64 threads, i64 rows, i64 cols, i64 depth, const float* x, const T* w, Out y) {
  parallel_for<Schedule::kInTurn>(threads, ceil_div(cols, kLanes), [=](i64 task) {
    const i64 col = task * kLanes;
    alignas(64) float sums[kFewestRows * kLanes];
    const Panel<T> panel(w + col * depth, depth, cols - col);
    const T* next = w + (col + threads * kLanes) * depth;
    across<kPairs>(rows, depth, {x, depth}, panel, {sums, kLanes}, next);
    for (i64 row = 0; row < rows; ++row) store(y[row] + col, load(sums + row * kLanes), cols - col);
  });
}

template <bool kPairs, class T>
void product(i64 threads, i64 rows, i64 cols, i64 depth, View a, Strided<T> b, Out c, bool add) {
  const bool is_projection = !add && a.row_stride == depth && b.row_stride == 1 && b.col_stride == depth;
  if (a.col_stride != 1) by_rows<kPairs>(threads, rows, cols, depth, a, b, c, add);
  else if (depth <= kShallowDepth && rows > kFewRows)
    shallow<kPairs>(threads, rows, cols, depth, a, b, c, add);
  else if (!is_projection || rows > kFewRows)
    by_columns<kPairs>(threads, rows, cols, depth, a, b, c, add);
  else if (sizeof(T) == 4 && fills_lanes(rows))
    swapped<kPairs>(threads, rows, cols, depth, a, reinterpret_cast<const float*>(b.data), c);
  else if (rows > kFewestRows) streamed<kPairs>(threads, rows, cols, depth, a, b.data, c);
  else transposed<kPairs>(threads, rows, cols, depth, a.data, b.data, c);
}

// Rounds the rows of x[rows, depth] to bf16, and returns them as pairs [rows, depth / 2].
View paired_along_rows(i64 threads, i64 rows, i64 depth, View x, Scratch& scratch) {
  float* pairs = scratch.floats(rows * depth / 2);
  parallel_for(rows > kFewestRows ? threads : 1, rows, [=](i64 row) {
    Bf16* to = reinterpret_cast<Bf16*>(pairs) + row * depth;
    each_vector(depth, [&](i64 k, i64 n) { store(to + k, load(x.from(row, k).data, n), n); });
  });
  return {pairs, depth / 2, 1};
}

// Rounds x[depth, cols] to bf16, and pairs its rows as [depth / 2, cols]. An odd last row gets 0s.
const float* paired_across_rows(i64 threads, i64 depth, i64 cols, In x, Scratch& scratch) {
  float* pairs = scratch.floats(ceil_div(depth, 2) * cols);
  parallel_for(threads, ceil_div(depth, 2), [=](i64 k) {
    each_vector(cols, [&](i64 col, i64 n) {
      const Vec second = 2 * k + 1 < depth ? load(x[2 * k + 1] + col, n) : Vec{};
      store(pairs + k * cols + col, paired(load(x[2 * k] + col, n), second), n);
    });
  });
  return pairs;
}

// Computes a weight's gradient, c (+)= a @ b for a column-major `a`, with both rounded to bf16.
void paired_product(i64 threads, i64 rows, i64 cols, i64 depth, View a, View b, Out c, bool add) {
  const float* left = paired_across_rows(threads, depth, rows, {a.data, a.col_stride}, rounded_a);
  const float* right = paired_across_rows(threads, depth, cols, {b.data, b.row_stride}, rounded_b);
  by_rows<true>(threads, rows, cols, ceil_div(depth, 2), {left, 1, rows}, View{right, cols, 1}, c,
                add);
}

// Computes c (+)= a @ b for a row-major `a`, which is rounded to bf16, and an even depth.
void paired_product(i64 threads, i64 rows, i64 cols, i64 depth, View a, Strided<Bf16> b, Out c,
                    bool add) {
  const View left = paired_along_rows(threads, rows, depth, a, rounded_a);
  if (b.row_stride == 1) {  // a weight's rows are made of pairs as they are
    const View right{reinterpret_cast<const float*>(b.data), 1, b.col_stride / 2};
    product<true>(threads, rows, cols, depth / 2, left, right, c, add);
  } else {
    const Strided<Bf16> right{b.data, 2 * b.row_stride, 1};
    by_columns<true>(threads, rows, cols, depth / 2, left, right, c, add);
  }
}

}  // namespace

// Computes c[rows, cols] (+)= a[rows, depth] @ b[depth, cols]. Each operand has one stride of 1.
// `b_bytes` is the size of an element of b, which is a float or a bf16. With `in_pairs`, the product
// is in bf16, and must be of a kind that `paired_product` takes.
static void gemm(i64 threads, i64 rows, i64 cols, i64 depth, const float* a, i64 a_row, i64 a_col,
                 const char* b, i64 b_row, i64 b_col, i64 b_bytes, float* c, i64 c_row, i64 add,
                 i64 in_pairs) {
  for (i64 row = 0; !depth && !add && row < rows; ++row) std::fill_n(c + row * c_row, cols, 0.f);
  if (!rows || !cols || !depth) return;
  const auto with = [&](auto* values) {
    const View left{a, a_row, a_col};
    const Strided<std::decay_t<decltype(*values)>> right{values, b_row, b_col};
    if (in_pairs) paired_product(threads, rows, cols, depth, left, right, {c, c_row}, add);
    else product<false>(threads, rows, cols, depth, left, right, {c, c_row}, add);
  };
  if (b_bytes == sizeof(Bf16)) with(reinterpret_cast<const Bf16*>(b));
  else with(reinterpret_cast<const float*>(b));
}
KERNEL(gemm);

// Computes c[rows, cols] = a[rows, depth] @ b[depth, cols], with the b of each row's group. Rows
// after the last group give 0.
static void grouped_gemm(i64 threads, i64 groups, const i64* ends, i64 rows, i64 cols, i64 depth,
                         const float* a, const char* b, i64 b_row, i64 b_col, i64 b_bytes, float* c,
                         i64 in_pairs) {
  for (i64 group = 0, first = 0; group < groups; first = ends[group++])
    gemm(threads, ends[group] - first, cols, depth, a + first * depth, depth, 1,
         b + group * depth * cols * b_bytes, b_row, b_col, b_bytes, c + first * cols, cols, false,
         in_pairs);
  std::fill(c + ends[groups - 1] * cols, c + rows * cols, 0.f);
}
KERNEL(grouped_gemm);

static void can_multiply_pairs(i64, i64* answer) { *answer = has_pair_instruction(); }
KERNEL(can_multiply_pairs);
