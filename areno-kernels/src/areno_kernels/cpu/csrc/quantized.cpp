// These kernels multiply by a quantized matrix, whose values are table[code] * scale. The values are
// made in registers as the codes are read, so at most one cache-sized block of them exists at a time.
//
// The sums have the order of `tile.h`, so a product has the bits of one with the dequantized matrix.
#include "panels.h"

namespace {

template <int... lanes>
constexpr Bits numbered(std::integer_sequence<int, lanes...>) {
  return Bits{lanes...};
}
constexpr Bits kLaneNumbers = numbered(std::make_integer_sequence<int, kLanes>{});

// Does what `paired` does, in two instructions on a processor that multiplies pairs.
INLINE Vec paired_quickly(Vec first, Vec second) {
#if defined(__AVX512F__)
  const Bits order = kLaneNumbers | (kLaneNumbers + 16) << 16;
  Vec halves, pairs;
  asm("vcvtne2ps2bf16 %2, %1, %0" : "=v"(halves) : "v"(second), "v"(first));
  asm("vpermw %2, %1, %0" : "=v"(pairs) : "v"(order), "v"(halves));
  return pairs;
#else
  return paired(first, second);
#endif
}

// Returns the table's entry for the lowest kBits bits of each lane.
template <int kBits>
INLINE Vec look_up(const float* table, Bits codes) {
#if defined(__AVX512F__)
  if constexpr (kBits == 4) return _mm512_permutexvar_ps((__m512i)codes, load(table));
  else return _mm512_i32gather_ps((__m512i)(codes & 255), table, 4);
#elif defined(__AVX2__)
  if constexpr (kBits == 8) return _mm256_i32gather_ps(table, (__m256i)(codes & 255), 4);
  const Vec low = _mm256_permutevar8x32_ps(load(table), (__m256i)codes);
  const Vec high = _mm256_permutevar8x32_ps(load(table + 8), (__m256i)codes);
  return _mm256_blendv_ps(low, high, (Vec)(codes << 28));
#else
  Vec values{};
  for (i64 i = 0; i < kLanes; ++i) values[i] = table[codes[i] % (1 << kBits)];
  return values;
#endif
}

// A product takes the values as they are, rounded to bf16, or rounded and in pairs.
enum class Values { kExact, kRounded, kPaired };

// A Quantized is a row-major matrix of codes. `block` neighbours in a row share a scale, and
// `block` is a multiple of 16.
template <int kBits, Values kValues>
struct Quantized {
  static constexpr bool kPairs = kValues == Values::kPaired;
  static constexpr i64 kDepthUnit = kPairs ? 2 : 1;  // values in one step along a product's depth
  static constexpr i64 kPerWord = 32 / kBits;

  const uint8_t* codes;
  const float *scales, *table;
  i64 width, block;

  i64 row_bytes() const { return width * kBits / 8; }
  i64 row_scales() const { return width / block; }

  INLINE Vec values(Bits lowest, Vec scale) const {
    const Vec exact = look_up<kBits>(table, lowest) * scale;
    return kValues == Values::kRounded ? (Vec)(rounded_bits(exact) << 16) : exact;
  }

  // Returns the values of kLanes columns of one row.
  INLINE Vec read_row(i64 row, i64 col, float scale) const {
    const uint8_t* first = codes + row * row_bytes() + col * kBits / 8;
    if constexpr (kBits == 8) {
      uint8_t __attribute__((vector_size(kLanes))) bytes;
      std::memcpy(&bytes, first, kLanes);
      return values(__builtin_convertvector(bytes, Bits), splat(scale));
    } else {
      uint32_t words[2] = {};
      std::memcpy(words, first, kLanes / 2);
      const Bits own = kLaneNumbers < 8 ? Bits{} + words[0] : Bits{} + words[1];
      return values(own >> kLaneNumbers % 8 * 4, splat(scale));
    }
  }

  // Calls body(step, its values) for the steps [start, end) along `count` rows from `first`, with
  // a row in each lane. It prefetches as many codes as it reads, from the row `ahead` onwards.
  template <class Body>
  INLINE void read_columns(i64 first, i64 count, i64 start, i64 end, i64 ahead, Body body) const {
    const auto* own = reinterpret_cast<const float*>(codes + first * row_bytes());
    const Panel<float> words(own, width / kPerWord, count);
    const Panel<float> own_scales(scales + first * row_scales(), row_scales(), count);
    const i64 last = end * kDepthUnit / kPerWord;
    i64 next_block = start * kDepthUnit / block, next_block_at = 0;
    Vec scale{};
    for (i64 word = start * kDepthUnit / kPerWord; word < last; word += kLanes) {
      const i64 loaded = std::min(kLanes, last - word);
      Vec square[kLanes];
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; ++i) square[i] = load(words.rows[i] + word, loaded);
      transpose(square);
      for (i64 i = 0; i < loaded; ++i) {
        const i64 col = (word + i) * kPerWord;
        __builtin_prefetch(codes + (ahead + i) * row_bytes() + 4 * word, 0, 2);
        if (col >= next_block_at) {
          __builtin_prefetch(scales + ahead * row_scales() + next_block * kLanes, 0, 2);
          scale = own_scales.column(next_block);
          next_block_at = ++next_block * block;
        }
        const auto at = [&](int j) { return values((Bits)square[i] >> j * kBits, scale); };
#pragma GCC unroll 8
        for (int j = 0; j < kPerWord; j += kDepthUnit)
          body((col + j) / kDepthUnit, kPairs ? paired_quickly(at(j), at(j + 1)) : at(j));
      }
    }
  }
};

// An Operand is the matrix w as the right side of a product, from a step and a column onwards. It
// is w.T for a projection, and w for the gradient of the projection's input.
template <class Matrix, bool kTransposed>
struct Operand {
  Matrix w;
  i64 step = 0, col = 0;
  Operand from(i64 steps, i64 cols) const { return {w, step + steps, col + cols}; }
};

INLINE Out place_in_panels(float* panels, i64 depth, i64 col) {
  return {panels + col / kPanelCols * kPanelCols * depth + col % kPanelCols, kPanelCols};
}

template <bool kPairs, class Matrix>
void pack_panels(i64 depth, i64 cols, Operand<Matrix, true> b, float* panels) {
  for (i64 col = 0; col < cols; col += kLanes) {
    const Out to = place_in_panels(panels, depth, col);
    b.w.read_columns(b.col + col, cols - col, b.step, b.step + depth, b.col + col + kLanes,
                     [&](i64 step, Vec values) { store(to[step - b.step], values); });
  }
}

template <bool kPairs, class Matrix>
void pack_panels(i64 depth, i64 cols, Operand<Matrix, false> b, float* panels) {
  const Matrix w = b.w;
  const i64 row_scales = w.row_scales();
  i64 blocks[kTaskWidth / kLanes];
  for (i64 col = 0; col < cols; col += kLanes) blocks[col / kLanes] = (b.col + col) / w.block;
  for (i64 k = 0; k < depth; ++k) {
    const i64 first = (b.step + k) * w.kDepthUnit;
    for (i64 row = first + 16; row < first + 16 + w.kDepthUnit; ++row) {
      const uint8_t* ahead = w.codes + row * w.row_bytes() + b.col * 4 / w.kPerWord;
      __builtin_prefetch(ahead), __builtin_prefetch(ahead + cols * 4 / w.kPerWord - 1);
      __builtin_prefetch(w.scales + row * row_scales + blocks[0]);
    }
    for (i64 col = 0; col < cols; col += kLanes) {
      const auto of = [&](i64 row) {
        return w.read_row(row, b.col + col, w.scales[row * row_scales + blocks[col / kLanes]]);
      };
      store(place_in_panels(panels, depth, col)[k],
            kPairs ? paired_quickly(of(first), of(first + 1)) : of(first));
    }
  }
}

// Computes y = x @ w.T for R rows of x, straight from the codes.
template <int R, class Matrix>
void few_rows(i64 threads, i64 cols, i64 depth, In x, Matrix w, Out y) {
  parallel_for<Schedule::kShrinking>(threads, ceil_div(cols, kLanes), [=](i64 task) {
    const i64 col = task * kLanes;
    Vec sums[R] = {};
    const auto add = [&](i64 step, Vec values) __attribute__((always_inline)) {
#pragma GCC unroll 8
      for (int r = 0; r < R; ++r)
        sums[r] = madd_as<Matrix::kPairs>(splat(x[r][step]), values, sums[r]);
    };
    w.read_columns(col, cols - col, 0, depth, col + kLanes, add);
#pragma GCC unroll 8
    for (int r = 0; r < R; ++r) store(y[r] + col, sums[r], cols - col);
  });
}

template <class Matrix, int... heights>
constexpr auto for_every_height(std::integer_sequence<int, heights...>) {
  return std::array{few_rows<heights + 1, Matrix>...};
}

template <class Matrix>
void product(i64 threads, i64 rows, i64 cols, i64 depth, const float* a, Matrix w, Out c,
             bool is_projection) {
  static constexpr auto by_height =
      for_every_height<Matrix>(std::make_integer_sequence<int, kFewestRows>{});
  constexpr bool kPairs = Matrix::kPairs;
  View left{a, depth, 1};
  if (kPairs) left = paired_along_rows(threads, rows, depth, left, rounded_a);
  const i64 steps = depth / w.kDepthUnit;
  if (!is_projection)
    by_columns<kPairs>(threads, rows, cols, steps, left, Operand<Matrix, false>{w}, c, false);
  else if (rows > kFewestRows)
    by_columns<kPairs>(threads, rows, cols, steps, left, Operand<Matrix, true>{w}, c, false);
  else by_height[rows - 1](threads, cols, steps, {left.data, steps}, w, c);
}

}  // namespace

// Computes c = a @ w.T if `is_projection`, or else c = a @ w, for w[groups, height, width]. Each row
// of `a` takes its group's matrix, and rows after the last group give 0. A null `ends` is one group.
static void quantized_gemm(i64 threads, i64 groups, const i64* ends, i64 rows, const float* a,
                           i64 height, i64 width, const uint8_t* codes, i64 bits,
                           const float* scales, i64 block, const float* table, i64 rounds,
                           i64 in_pairs, i64 is_projection, float* c) {
  const i64 cols = is_projection ? height : width, depth = is_projection ? width : height;
  const auto with = [&](auto w) {
    w = {codes, scales, table, width, block};
    i64 first = 0;
    for (i64 group = 0; group < groups; ++group) {
      const i64 end = ends ? ends[group] : rows;
      if (first < end)
        product(threads, end - first, cols, depth, a + first * depth, w, {c + first * cols, cols},
                is_projection);
      first = end, w.codes += height * w.row_bytes(), w.scales += height * w.row_scales();
    }
    std::fill(c + first * cols, c + rows * cols, 0.f);
  };
  const auto of_size = [&](auto size) {
    if (in_pairs) with(Quantized<size(), Values::kPaired>{});
    else if (rounds) with(Quantized<size(), Values::kRounded>{});
    else with(Quantized<size(), Values::kExact>{});
  };
  if (bits == 4) of_size(std::integral_constant<int, 4>{});
  else of_size(std::integral_constant<int, 8>{});
}
KERNEL(quantized_gemm);
