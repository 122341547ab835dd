// These kernels multiply by a matrix of 8-bit or 4-bit integers, and round the other operand to 8
// bits for each product. A token's result depends on no other token, and on no tile or thread.
#include <array>

#include "integer_matrix.h"

namespace {

constexpr i64 kBandRows = 48;            // these tokens' spans stay in L2, beside a task's weights
constexpr i64 kTaskCols = 96;
constexpr i64 kScratchRow = kSpan + 64;  // the extra line keeps rows in different sets of the cache

thread_local Scratch own_scratch, rounded_scratch;

using FourFloats = float __attribute__((vector_size(16)));

// A Block is one span of a product: out[rows, cols] (+)= x[rows] @ w[cols, depth].T * scales[cols].
struct Block {
  i64 rows, cols, depth;
  const Span* x;
  const uint8_t* w;  // it has whole tiles of rows
  i64 w_stride;
  const float* scales;  // or null
  float* out;
  i64 out_stride;
  bool add;
};

template <class Tile, int R, int kStrides>
__attribute__((noinline)) void tile(const Block& block, i64 row, i64 col, Ahead& shared_ahead) {
  Four sums[R];
  Ahead ahead = shared_ahead;
  Tile::template multiply<R, kStrides>(block.depth, block.x + row, block.w + col * block.w_stride, block.w_stride, ahead, sums);
  shared_ahead = ahead;
  const auto write = [&](i64 bytes) __attribute__((always_inline)) {
    FourFloats scales = FourFloats{} + 1;
    if (block.scales) std::memcpy(&scales, block.scales + col, bytes);
#pragma GCC unroll 4
    for (int r = 0; r < R; ++r) {
      float* to = block.out + (row + r) * block.out_stride + col;
      FourFloats total{};
      if (block.add) std::memcpy(&total, to, bytes);
      total += __builtin_convertvector(sums[r], FourFloats) * block.x[row + r].scale * scales;
      std::memcpy(to, &total, bytes);
    }
  };
  if (col + kIntegerCols <= block.cols) write(sizeof(FourFloats));
  else write(sizeof(float) * (block.cols - col));
}

template <class Tile, int kStrides, int... heights>
constexpr auto tiles(std::integer_sequence<int, heights...>) {
  return std::array{tile<Tile, heights + 1, kStrides>...};
}

template <class Tile, int kStrides>
void multiply(const Block& block, Ahead& ahead) {
  static constexpr auto by_height = tiles<Tile, kStrides>(std::make_integer_sequence<int, Tile::kRows>{});
  for (i64 first = 0; first < block.rows; first += kBandRows) {
    const i64 end = std::min(block.rows, first + kBandRows);
    for (i64 col = 0; col < block.cols; col += kIntegerCols)
      for (i64 row = first; row < end;) {
        const i64 left = end - row;  // a last tile of one row would be slow
        const i64 height = left == Tile::kRows + 1 ? ceil_div(left, 2) : std::min<i64>(left, Tile::kRows);
        by_height[height - 1](block, row, col, ahead);
        row += height;
      }
  }
}

// Rounds a[rows, depth] * factors[depth] to spans [depth / kSpan, rows], after any rotation.
template <class Tile>
const Span* rounded(i64 threads, i64 rows, i64 depth, const float* a, const float* factors, i64 rotation, Grouping grouping) {
  const i64 count = ceil_div(depth, kSpan) * rows;
  Span* spans = reinterpret_cast<Span*>(rounded_scratch.floats(count * sizeof(Span) / 4));
  parallel_for(threads_for(rows * depth, threads), count, [=](i64 task) {
    const i64 first = task / rows * kSpan, size = std::min(kSpan, depth - first), whole = padded(size);
    alignas(64) float values[kSpan];
    multiplied(a + task % rows * depth + first, factors + first, size, values);
    if (rotation > 1) hadamard(values, whole, rotation);
    const float factor = factor_for(values, whole, largest<true>(values, whole), grouping);
    round_to_bytes(values, whole, factor, 0, spans[task].values);
    spans[task].scale = factor == 0 ? 0 : 1 / factor;
    Tile::finish(spans[task], whole, grouping.strides);
  });
  return spans;
}

// Computes y = x @ w.T. With few rows, reading w is most of the work, so a task is one tile wide,
// and prefetches the next.
template <class Tile>
void project(i64 threads, i64 rows, const float* x, Stored w, const float* factors, i64 rotation, float* y) {
  const Span* spans = rounded<Tile>(threads, rows, w.width, x, factors, rotation, kInputs);
  const bool is_few = rows <= kBandRows;
  const i64 task_cols = is_few ? kIntegerCols : kTaskCols;
  const i64 turns = (rows + (w.codebooks ? kIntegerCols : 0)) * ceil_div(w.width, 256);  // decoding a row is a turn
  const i64 step = is_few ? ceil_div(kIntegerCols * w.row_bytes(), turns) : 0;
  parallel_for<Schedule::kShrinking>(threads, ceil_div(w.height, task_cols), [=](i64 task) {
    const i64 col = task * task_cols, cols = std::min(task_cols, w.height - col);
    const uint8_t* next = w.row(col + kIntegerCols);
    Ahead ahead{next, next, step};
    for (i64 first = 0; first < w.width; first += kSpan) {
      Block block{rows, cols, padded(std::min(kSpan, w.width - first)), spans + first / kSpan * rows,
                  w.row(col) + first, w.row_bytes(), w.scales + col, y + col, w.height, first > 0};
      if (w.codebooks || cols % kIntegerCols) {
        uint8_t* copy = reinterpret_cast<uint8_t*>(own_scratch.floats(kTaskCols * kScratchRow / 4));
        for (i64 i = 0; i < cols; ++i)
          for (i64 k = 0; k < block.depth; k += 256, ahead.fetch(1))
            w.read(col + i, first + k, std::min<i64>(256, block.depth - k), copy + i * kScratchRow + k);
        block.w = copy, block.w_stride = kScratchRow;
      }
      multiply<Tile, kInputs.strides>(block, ahead);
    }
  });
}

// Computes dx = grad @ w. The weights' scales go into the gradient, and the result is rotated back.
template <class Tile>
void project_back(i64 threads, i64 rows, const float* grad, Stored w, const float* factors, i64 rotation, float* dx) {
  const Span* spans = rounded<Tile>(threads, rows, w.height, grad, w.scales, 1, kGradients);
  parallel_for<Schedule::kDynamic>(threads, ceil_div(w.width, kUnit), [=](i64 task) {
    const i64 col = task * kUnit;
    uint8_t* copy = reinterpret_cast<uint8_t*>(own_scratch.floats(kUnit * kScratchRow / 4));
    for (i64 first = 0; first < w.height; first += kSpan) {
      const i64 depth = std::min(kSpan, w.height - first);
      w.read_transposed(first, depth, col, copy, kScratchRow);
      Ahead none;
      multiply<Tile, kGradients.strides>({rows, std::min(kUnit, w.width - col), padded(depth), spans + first / kSpan * rows,
                                         copy, kScratchRow, nullptr, dx + col, w.width, first > 0}, none);
    }
  });
  parallel_for(threads_for(rows * w.width, threads), rows, [=](i64 row) {
    for (i64 first = 0; first < w.width; first += kSpan) {
      const i64 size = std::min(kSpan, w.width - first);
      float* own = dx + row * w.width + first;
      alignas(64) float values[kSpan];
      std::fill(std::copy_n(own, size, values), values + padded(size), 0.f);
      hadamard(values, padded(size), rotation);
      each_vector(size, [&](i64 i, i64 n) { store(own + i, load(values + i) * load(factors + first + i, n), n); });
    }
  });
}

}  // namespace

// Computes a @ w.T for a projection, or else a @ w, for w[groups, height, width]. `ends` divides the
// rows among the groups, or is null. Rows after the last group give 0. With `plainly`, no special
// instruction is used.
static void integer_gemm(i64 threads, i64 groups, const i64* ends, i64 rows, const float* a, i64 height, i64 width,
                         const uint8_t* codes, const float* scales, const uint8_t* codebooks, const float* factors,
                         i64 rotation, i64 is_projection, i64 plainly, float* out) {
  const Stored all{codes, scales, codebooks, height, width};
  const i64 depth = is_projection ? width : height, cols = is_projection ? height : width;
  auto product = is_projection ? project<UsualTile> : project_back<UsualTile>;
  if (NativeDot::is_present()) product = is_projection ? project<DotTile<NativeDot>> : project_back<DotTile<NativeDot>>;
  if (plainly) product = is_projection ? project<DotTile<PlainDot>> : project_back<DotTile<PlainDot>>;
  i64 first = 0;
  for (i64 group = 0; group < groups; ++group) {
    const i64 end = ends ? ends[group] : rows;
    if (first < end) product(threads, end - first, a + first * depth, all.expert(group), factors, rotation, out + first * cols);
    first = end;
  }
  std::fill(out + first * cols, out + rows * cols, 0.f);
}
KERNEL(integer_gemm);
