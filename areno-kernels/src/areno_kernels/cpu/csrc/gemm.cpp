// These kernels are threaded matrix products. Weights are packed one cache-sized block at a time,
// as they are read, so sampling and training share one copy and an update has nothing to repack.
//
// Each thread takes the next slice of the weights when it is free, as cores often differ in speed.
#include <numeric>

#include "panels.h"

namespace {

constexpr i64 kPanelDepth = 192;  // with few rows, a panel stays near L1
constexpr i64 kShallowDepth = 32; // up to this depth, moving the output takes most of the time
constexpr i64 kFewRows = 128;     // up to this many rows, loading weights takes much of the time
constexpr i64 kSwappedRows = 48, kSwappedDepth = 256;  // a block of the rows stays near L1

thread_local Scratch shared_scratch, rounded_b;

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

// Returns whether `rows` nearly fill the vectors of a few panels.
constexpr bool fills_lanes(i64 rows) {
  const i64 lanes = ceil_div(rows, kLanes) * kLanes;
  return kFewestRows < rows && lanes <= kSwappedRows && 5 * rows >= 4 * lanes;
}

// Returns w[count, run] as floats, whose rows are `depth` apart. Any copy goes to `wide`.
template <class T>
INLINE View widened(const T* w, i64 count, i64 run, i64 depth, float* wide) {
  if constexpr (std::is_same_v<T, float>) return {w, depth, 1};
  for (i64 row = 0; row < count; ++row)
    each_vector(run, [&](i64 k, i64 n) { store(wide + row * kSwappedDepth + k, load(w + row * depth + k, n)); });
  return {wide, kSwappedDepth, 1};
}

// Computes y = x @ w.T for rows of x that fill the lanes. Here x is the packed operand, so w is
// read as it lies, at an even pace, and is never transposed.
template <bool kPairs, class T>
void swapped(i64 threads, i64 rows, i64 cols, i64 depth, View x, const T* w, Out y) {
  constexpr i64 kWidth = std::lcm(kLanes, kTileRows);
  const i64 lanes = ceil_div(rows, kLanes) * kLanes, panels = ceil_div(lanes, kPanelCols);
  const i64 block = depth_block(depth, kSwappedDepth), step = ceil_div(sizeof(T) * kTileRows, panels);
  float* packed = shared_scratch.floats(depth * panels * kPanelCols);
  pack_panels<kPairs, false>(depth, rows, View{x.data, 1, x.row_stride}, packed);
  parallel_for<Schedule::kShrinking>(threads, ceil_div(cols, kWidth), [=](i64 task) {
    const i64 col = task * kWidth, width = std::min(kWidth, cols - col);
    alignas(64) float sums[kWidth * kSwappedRows], wide[kTileRows * kSwappedDepth];
    Prefetch ahead{w + (col + kWidth) * depth, step};
    for (i64 k = 0; k < depth; k += block)
      for (i64 j = 0, run = std::min(block, depth - k); j < width; j += kTileRows) {
        const i64 count = std::min(kTileRows, width - j);
        const View left = widened(w + (col + j) * depth + k, count, run, depth, wide);
        for (i64 lane = 0; lane < lanes; lane += kPanelCols, ahead.skip(run))
          multiply_panel<kPairs>(count, std::min(kPanelCols, lanes - lane), run, left, packed + lane * depth + k * kPanelCols,
                                 {sums + j * kSwappedRows + lane, kSwappedRows}, k > 0, ahead);
      }
    for (i64 j = 0; j < width; j += kLanes)
      for (i64 first = 0; first < rows; first += kLanes)
        Panel<float>(sums + j * kSwappedRows, kSwappedRows, width - j).read_step(first, [&](i64 row, Vec values) {
          if (row < rows) store(y[row] + col + j, values, width - j);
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

// Computes y = x @ w.T for one row of x. A panel's sums are then one chain, in which each
// multiply-add waits for the last, and narrow vectors fall behind the memory. So a task runs two
// panels at once. The second trails the first, or all their rows could meet in one set of the cache.
template <bool kPairs, class T>
void two_chains(i64 threads, i64 cols, i64 depth, const float* x, const T* w, float* y) {
  constexpr i64 kStep = Panel<T>::kStep, kLag = 4 * kStep, kWidth = 2 * kLanes;
  parallel_for<Schedule::kInTurn>(threads, cols / kWidth, [=](i64 task) {
    const i64 col = task * kWidth;
    const Panel<T> first(w + col * depth, depth, kLanes);
    const Panel<T> second(w + (col + kLanes) * depth, depth, kLanes);
    const char* ahead = reinterpret_cast<const char*>(w + (col + threads * kWidth) * depth);
    Vec sums[2] = {};
    const auto add_to = [=](Vec& sum) {
      return [=, &sum](i64 k, Vec values) __attribute__((always_inline)) {
        sum = madd_as<kPairs>(splat(x[k]), values, sum);
      };
    };
    for (i64 k = 0; k < depth + kLag; k += kStep) {
      for (i64 bytes = 0; bytes < kWidth * i64(sizeof(Vec)); bytes += 64, ahead += 64)
        __builtin_prefetch(ahead, 0, 2);
      if (k < depth) first.read_step(k, add_to(sums[0]));
      if (k >= kLag) second.read_step(k - kLag, add_to(sums[1]));
    }
    std::memcpy(y + col, sums, sizeof sums);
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
  else if (fills_lanes(rows)) swapped<kPairs>(threads, rows, cols, depth, a, b.data, c);
  else if (rows > kFewestRows) streamed<kPairs>(threads, rows, cols, depth, a, b.data, c);
  else if (rows == 1 && kLanes < 16 && cols % (2 * kLanes) == 0 && depth % Panel<T>::kStep == 0)
    two_chains<kPairs>(threads, cols, depth, a.data, b.data, c.data);
  else transposed<kPairs>(threads, rows, cols, depth, a.data, b.data, c);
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
