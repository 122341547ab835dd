// This kernel adds LoRA's terms for a few rows, each with its own adapter. A task takes some rows
// through both matrices of one term, so the threads meet only once. Sums are in the order of
// `tile.h`, so the results are bitwise those of two matrix products.
#include "columns.h"

namespace {

thread_local Scratch scratch;

struct Term {
  i64 adapter, first, outputs, rank;
  const float *down, *up;
  double scale;
};

struct Task {
  const Term* term;
  i64 count, rows[kFewestRows];
};

// Computes y[R][cols] += x[R][depth] @ w[cols, depth].T, for rows that lie anywhere.
template <int R>
INLINE void add_product(i64 depth, i64 cols, const float* const* x, const float* w, float* const* y) {
  for (i64 col = 0; col < cols; col += kLanes) {
    const Panel<float> panel(w + col * depth, depth, cols - col);
    Vec sums[R];
#pragma GCC unroll 8
    for (int r = 0; r < R; ++r) sums[r] = load(y[r] + col, cols - col);
    const auto add = [&](i64 k, Vec values) __attribute__((always_inline)) {
#pragma GCC unroll 8
      for (int r = 0; r < R; ++r) sums[r] = madd(splat(x[r][k]), values, sums[r]);
    };
    const i64 ahead = depth > 4 * kLanes ? 4 * kLanes : 2 * kLanes * depth;  // along a row, or two panels on
    i64 k = 0;
    for (; k + kLanes <= depth; k += kLanes) {
      for (const float* row : panel.rows) __builtin_prefetch(row + k + ahead);
      panel.read_step(k, add);
    }
    for (; k < depth; ++k) add(k, panel.column(k));
#pragma GCC unroll 8
    for (int r = 0; r < R; ++r) store(y[r] + col, sums[r], cols - col);
  }
}

template <int R>
void add_term(const Task& task, In x, Out y) {
  const Term& term = *task.term;
  float* inner = scratch.floats(R * term.rank);
  const float* inputs[R];
  float *inners[R], *outputs[R];
  for (int r = 0; r < R; ++r)
    inputs[r] = x[task.rows[r]], inners[r] = inner + r * term.rank, outputs[r] = y[task.rows[r]] + term.first;
  std::fill_n(inner, R * term.rank, 0.f);
  add_product<R>(x.stride, term.rank, inputs, term.down, inners);
  for (i64 i = 0; i < R * term.rank; ++i) inner[i] *= float(term.scale);
  add_product<R>(term.rank, term.outputs, inners, term.up, outputs);
}

template <int... heights>
constexpr auto by_height(std::integer_sequence<int, heights...>) {
  return std::array{add_term<heights + 1>...};
}

}  // namespace

// Adds to each row of y[rows, cols] the terms of its adapter, for x[rows, depth]. Without
// `adapters`, every row has adapter 0.
static void add_low_rank(i64 threads, i64 rows, i64 cols, i64 depth, float* y, const float* x, const i64* adapters,
                         Tail<Term> terms) {
  std::vector<Task> tasks;
  for (const Term* term = terms.records; term < terms.records + terms.count; ++term)
    for (i64 row = 0; row < rows; ++row) {
      if ((adapters ? adapters[row] : 0) != term->adapter) continue;
      if (tasks.empty() || tasks.back().term != term || tasks.back().count == kFewestRows) tasks.push_back({term, 0, {}});
      tasks.back().rows[tasks.back().count++] = row;
    }
  static constexpr auto add = by_height(std::make_integer_sequence<int, kFewestRows>{});
  parallel_for<Schedule::kDynamic>(tasks.size() > 1 ? threads : 1, tasks.size(), [=, &tasks](i64 task) {
    add[tasks[task].count - 1](tasks[task], {x, depth}, {y, cols});
  });
}
KERNEL(add_low_rank);
