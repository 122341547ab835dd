// Threaded matrix products. Weights are packed a cache-sized block at a time, as they are read,
// so sampling and training share one copy of them and an update has nothing to refresh.
//
// Threads take slices of the weights as they become free: cores are often not equally fast.
#include "tile.h"

namespace {

constexpr i64 kDepthBlock = 640;  // a strip of kTileRows rows stays in L1
constexpr i64 kTaskWidth = 96;    // a task's packed block stays in L2
constexpr i64 kFewRows = 64;      // up to here, packing the weights costs more than it saves

thread_local Scratch own_scratch, shared_scratch;

using Quad = float __attribute__((vector_size(16), aligned(4)));

// to[4, 4] = from[4, 4] transposed.
INLINE void transpose4(In from, Out to) {
  Quad in[4];
  for (int i = 0; i < 4; ++i) in[i] = *reinterpret_cast<const Quad*>(from[i]);
  for (int i = 0; i < 4; ++i)
    *reinterpret_cast<Quad*>(to[i]) = Quad{in[0][i], in[1][i], in[2][i], in[3][i]};
}

// to[cols, rows] = from[rows, cols] transposed.
void transpose(i64 rows, i64 cols, In from, Out to) {
  const i64 whole_rows = rows / 4 * 4, whole_cols = cols / 4 * 4;
  for (i64 r = 0; r < whole_rows; r += 4)
    for (i64 c = 0; c < whole_cols; c += 4) transpose4(from.from(r, c), to.from(c, r));
  for (i64 r = 0; r < rows; ++r)
    for (i64 c = r < whole_rows ? whole_cols : 0; c < cols; ++c) to[c][r] = from[r][c];
}

// Lays b[depth, cols] out as panels [cols / kTileCols, depth, kTileCols].
void pack_panels(i64 depth, i64 cols, View b, float* panels) {
  if (b.col_stride != 1) {
    for (i64 col = 0; col < cols; col += kTileCols)
      transpose(std::min(kTileCols, cols - col), depth, {b.from(0, col).data, b.col_stride},
                {panels + col * depth, kTileCols});
    return;
  }
  for (i64 k = 0; k < depth; ++k) {
    const float* row = b.from(k, 0).data;
    each_vector(cols, [&](i64 col, i64 n) {
      __builtin_prefetch(row + 8 * b.row_stride + col);
      const i64 within = col % kTileCols;
      store(panels + (col - within) * depth + k * kTileCols + within, load(row + col, n));
    });
  }
}

// The size of equal blocks, none above kDepthBlock, that cover `depth`.
i64 depth_block(i64 depth) { return ceil_div(depth, 4 * ceil_div(depth, kDepthBlock)) * 4; }

// Edges of slices of [0, size), in multiples of `unit`. They narrow towards the end, so that
// the threads finish together.
std::vector<i64> slice_edges(i64 size, i64 unit, i64 threads) {
  std::vector<i64> edges{0};
  for (i64 at = 0; at < size; edges.push_back(std::min(at, size)))
    at += std::clamp((size - at) / (2 * threads) / unit * unit, unit, kTaskWidth);
  return edges;
}

// c (+)= a @ b for a row-major `a`. A task packs a slice of b, and all of `a` passes by it.
void by_columns(i64 threads, i64 rows, i64 cols, i64 depth, View a, View b, Out c, bool add) {
  const std::vector<i64> edges = slice_edges(cols, kTileCols, threads);
  const i64 slices = edges.size() - 1, block = depth_block(depth);
  // With more threads than slices, the rows are shared out too.
  const i64 bands = ceil_div(threads, slices), band = ceil_div(rows, bands * kTileRows) * kTileRows;
#pragma omp parallel for num_threads(threads) schedule(dynamic)
  for (i64 task = 0; task < slices * bands; ++task) {
    const i64 col = edges[task / bands], width = edges[task / bands + 1] - col;
    const i64 first = task % bands * band, end = std::min(rows, first + band);
    float* panels = own_scratch.floats(block * kTaskWidth);
    for (i64 k = 0; k < depth; k += block) {
      const i64 run = std::min(block, depth - k);
      pack_panels(run, width, b.from(k, col), panels);
      for (i64 row = first; row < end; row += kTileRows)
        for (i64 j = 0; j < width; j += kTileCols) {
          // Each tile fetches one row of the next strip.
          const Prefetch ahead{a.from(row + kTileRows + j / kTileCols, k).data, 4};
          multiply<true>(std::min(kTileRows, end - row), std::min(kTileCols, width - j), run,
                         a.from(row, k), {panels + j * run, kTileCols}, c.from(row, col + j),
                         add || k > 0, ahead);
        }
    }
  }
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

// c (+)= a @ b for a column-major `a`, as in a weight's gradient. The threads pack b together;
// then a task packs a slice of `a`, and all of b passes by it.
void by_rows(i64 threads, i64 rows, i64 cols, i64 depth, View a, View b, Out c, bool add) {
  const std::vector<i64> edges = slice_edges(rows, kTileRows, threads);
  const i64 slices = edges.size() - 1, block = depth_block(depth);
  float* panels = shared_scratch.floats(block * ceil_div(cols, kTileCols) * kTileCols);
#pragma omp parallel num_threads(threads)
  for (i64 k = 0; k < depth; k += block) {
    const i64 run = std::min(block, depth - k);
#pragma omp for schedule(dynamic)
    for (i64 col = 0; col < cols; col += kTaskWidth)
      pack_panels(run, std::min(kTaskWidth, cols - col), b.from(k, col), panels + col * run);
#pragma omp for schedule(dynamic)
    for (i64 task = 0; task < slices; ++task) {
      const i64 first = edges[task], height = edges[task + 1] - first;
      float* strips = own_scratch.floats(block * kTaskWidth);
      pack_strips(height, run, a.from(first, k), strips);
      const i64 step = ceil_div(4 * kTileCols, ceil_div(height, kTileRows));
      for (i64 col = 0; col < cols; col += kTileCols) {
        Prefetch ahead{panels + (col + kTileCols) * run, step};
        for (i64 row = 0; row < height; row += kTileRows, ahead.skip(run)) {
          const Out out = c.from(first + row, col);
          for (i64 r = 0; r < kTileRows; ++r) __builtin_prefetch(out[r] + 2 * kTileCols - 1, 1, 2);
          multiply<true>(std::min(kTileRows, height - row), std::min(kTileCols, cols - col), run,
                         {strips + row * run, 1, kTileRows}, {panels + col * run, kTileCols}, out,
                         add || k > 0, ahead);
        }
      }
    }
  }
}

// y = x @ w.T for a few rows of x: they fill the lanes, and w streams past once, unpacked.
void streamed(i64 threads, i64 rows, i64 cols, i64 depth, const float* x, const float* w, Out y) {
  const i64 panel_count = ceil_div(rows, kTileCols), step = ceil_div(4 * kTileRows, panel_count);
  const std::vector<i64> edges = slice_edges(cols, kTileRows, threads);
#pragma omp parallel num_threads(threads)
  {
    float* panels = own_scratch.floats(panel_count * kTileCols * depth);
    if (rows % kLanes)
      std::fill_n(panels + (panel_count - 1) * kTileCols * depth, kTileCols * depth, 0.f);
    pack_panels(depth, rows, {x, 1, depth}, panels);
#pragma omp for schedule(dynamic) nowait
    for (size_t task = 1; task < edges.size(); ++task)
      for (i64 col = edges[task - 1]; col < edges[task]; col += kTileRows) {
        const i64 height = std::min(kTileRows, cols - col);
        Prefetch ahead{w + (col + kTileRows) * depth, step};
        for (i64 row = 0; row < rows; row += kTileCols, ahead.skip(depth)) {
          const i64 width = std::min(kTileCols, rows - row);
          const i64 lanes = ceil_div(width, kLanes) * kLanes;
          alignas(64) float sums[kTileRows * kTileCols];
          multiply<true>(height, lanes, depth, {w + col * depth, depth, 1},
                         {panels + row * depth, kTileCols}, {sums, kTileCols}, false, ahead);
          transpose(height, width, {sums, kTileCols}, y.from(row, col));
        }
      }
  }
}

}  // namespace

// c[rows, cols] (+)= a[rows, depth] @ b[depth, cols]. Each operand has one stride of 1.
static void gemm(i64 threads, i64 rows, i64 cols, i64 depth, const float* a, i64 a_row, i64 a_col,
                 const float* b, i64 b_row, i64 b_col, float* c, i64 add) {
  if (!depth && !add) std::fill_n(c, rows * cols, 0.f);
  if (!rows || !cols || !depth) return;
  const View left{a, a_row, a_col}, right{b, b_row, b_col};
  if (a_col != 1)
    by_rows(threads, rows, cols, depth, left, right, {c, cols}, add);
  else if (rows <= kFewRows && !add && a_row == depth && b_row == 1 && b_col == depth)
    streamed(threads, rows, cols, depth, a, b, {c, cols});
  else
    by_columns(threads, rows, cols, depth, left, right, {c, cols}, add);
}
KERNEL(gemm);

// c[rows, cols] = a[rows, depth] @ its group's b[depth, cols]. Rows after the last group give 0.
static void grouped_gemm(i64 threads, i64 groups, const i64* ends, i64 rows, i64 cols, i64 depth,
                         const float* a, const float* b, i64 b_row, i64 b_col, float* c) {
  for (i64 group = 0, first = 0; group < groups; first = ends[group++])
    gemm(threads, ends[group] - first, cols, depth, a + first * depth, depth, 1,
         b + group * depth * cols, b_row, b_col, c + first * cols, false);
  std::fill(c + ends[groups - 1] * cols, c + rows * cols, 0.f);
}
KERNEL(grouped_gemm);
