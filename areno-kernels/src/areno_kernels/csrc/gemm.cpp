// Threaded matrix products. Weights are packed a cache-sized block at a time, as they are read,
// so sampling and training share one copy of them and an update has nothing to refresh.
#include "tile.h"

namespace {

constexpr i64 kDepthBlock = 256;  // a packed panel stays in L1
constexpr i64 kRowBlock = 144;    // the left block stays in L2
constexpr i64 kColBlock = 768;
constexpr i64 kFewRows = 64;      // up to here, packing the weights costs more than it saves

thread_local Scratch left_scratch, right_scratch;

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
      const i64 within = col % kTileCols;
      store(panels + (col - within) * depth + k * kTileCols + within, load(row + col, n));
    });
  }
}

// The size of equal blocks, none above `limit`, that cover `size`; a multiple of `unit`.
i64 even_block(i64 size, i64 limit, i64 unit) {
  return ceil_div(ceil_div(size, ceil_div(size, limit)), unit) * unit;
}

void blocked(i64 rows, i64 cols, i64 depth, View a, View b, Out c, bool add) {
  const i64 col_block = even_block(cols, kColBlock, kTileCols);
  const i64 depth_block = even_block(depth, kDepthBlock, 4);
  float* panels = right_scratch.floats(depth_block * col_block);
  float* strips = left_scratch.floats(depth_block * kRowBlock + 8);
  for (i64 col = 0; col < cols; col += col_block) {
    const i64 width = std::min(col_block, cols - col);
    for (i64 k = 0; k < depth; k += depth_block) {
      const i64 run = std::min(depth_block, depth - k);
      pack_panels(run, width, b.from(k, col), panels);
      for (i64 row = 0; row < rows; row += kRowBlock) {
        const i64 height = std::min(kRowBlock, rows - row);
        const View left = a.from(row, k);
        // A transposed left operand would touch a new cache line at every turn of the tile.
        const bool gather = a.col_stride != 1;
        for (i64 i = 0; gather && i < run; ++i)
          for (i64 r = 0; r < height; r += kTileRows) {
            float* to = strips + r * run + i * kTileRows;
            if (r + kTileRows <= height)
              std::memcpy(to, left.from(r, i).data, 4 * kTileRows);
            else
              std::memcpy(to, left.from(r, i).data, 4 * (height - r));
          }
        for (i64 j = 0; j < width; j += kTileCols)
          for (i64 r = 0; r < height; r += kTileRows) {
            const Out out = c.from(row + r, col + j);
            for (i64 next = kTileRows; next < 2 * kTileRows; ++next)
              __builtin_prefetch(out[next], 1);
            multiply(std::min(kTileRows, height - r), std::min(kTileCols, width - j), run,
                     gather ? View{strips + r * run, 1, kTileRows} : left.from(r, 0),
                     {panels + j * run, kTileCols}, out, add || k > 0);
          }
      }
    }
  }
}

// y = x @ w.T for a few rows of x: they fill the lanes, and w streams past once, unpacked.
void streamed(i64 rows, i64 cols, i64 depth, const float* x, const float* w, Out y) {
  const i64 panel_count = ceil_div(rows, kTileCols);
  float* panels = right_scratch.floats(panel_count * kTileCols * depth);
  if (rows % kLanes)
    std::fill_n(panels + (panel_count - 1) * kTileCols * depth, kTileCols * depth, 0.f);
  pack_panels(depth, rows, {x, 1, depth}, panels);
  const i64 step = ceil_div(4 * kTileRows, panel_count);
  for (i64 col = 0; col < cols; col += kTileRows) {
    const i64 height = std::min(kTileRows, cols - col);
    const char* next = reinterpret_cast<const char*>(w + (col + kTileRows) * depth);
    for (i64 row = 0; row < rows; row += kTileCols, next += step * depth) {
      const i64 width = std::min(kTileCols, rows - row);
      alignas(64) float sums[kTileRows * kTileCols];
      multiply<true>(height, ceil_div(width, kLanes) * kLanes, depth, {w + col * depth, depth, 1},
                     {panels + row * depth, kTileCols}, {sums, kTileCols}, false, {next, step});
      transpose(height, width, {sums, kTileCols}, y.from(row, col));
    }
  }
}

}  // namespace

// c[rows, cols] (+)= a[rows, depth] @ b[depth, cols]. Each operand has one stride of 1.
EXPORT void gemm(i64 threads, i64 rows, i64 cols, i64 depth, const float* a, i64 a_row, i64 a_col,
                 const float* b, i64 b_row, i64 b_col, float* c, i64 add) {
  if (!depth && !add) std::fill_n(c, rows * cols, 0.f);
  if (!rows || !cols || !depth) return;
  const bool stream =
      rows <= kFewRows && !add && a_row == depth && a_col == 1 && b_row == 1 && b_col == depth;
  // Threads share c as the grid that makes each of them pack the least.
  i64 down = 1;
  for (i64 d = 2; d <= threads && !stream; ++d)
    if (threads % d == 0 && rows / d + cols * d / threads < rows / down + cols * down / threads)
      down = d;
  const i64 across = threads / down;
  const i64 height = ceil_div(ceil_div(rows, down), kTileRows) * kTileRows;
  const i64 width = ceil_div(ceil_div(cols, across), kTileCols) * kTileCols;
#pragma omp parallel for num_threads(threads)
  for (i64 cell = 0; cell < threads; ++cell) {
    const i64 row = cell / across * height, col = cell % across * width;
    const i64 m = std::min(height, rows - row), n = std::min(width, cols - col);
    if (m <= 0 || n <= 0) continue;
    const Out out = Out{c, cols}.from(row, col);
    if (stream)
      streamed(m, n, depth, a, b + col * depth, out);
    else
      blocked(m, n, depth, View{a, a_row, a_col}.from(row, 0), View{b, b_row, b_col}.from(0, col),
              out, add);
  }
}
