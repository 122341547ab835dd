// This kernel rotates a matrix's rows and rounds them to 8 or 4 bits, as areno_quant/rounding.py does.
#include "integer_matrix.h"

namespace {

constexpr int kBooks = 64, kBins = 256;  // a weight is first rounded to half a unit of the codebooks
constexpr float kDeviation = 17, kLargest = 80;  // of a row, in those units

thread_local Scratch own_scratch;

// A Search holds each bin's nearest entry in each codebook, and its squared distance from that.
struct Search {
  uint8_t nearest[kBooks][kBins];
  alignas(64) uint16_t errors[kBins][kBooks];

  explicit Search(const uint8_t* codebooks) {
    for (int book = 0; book < kBooks; ++book)
      for (int bin = 0; bin < kBins; ++bin) {
        const auto distance = [&](int entry) { return std::abs(2 * codebooks[16 * book + entry] - 128 - bin); };
        int best = 0;
        for (int entry = 1; entry < 16; ++entry) best = distance(entry) < distance(best) ? entry : best;
        nearest[book][bin] = best;
        errors[bin][book] = std::min(distance(best) * distance(best), 2047);  // 32 of them fit 16 bits
      }
  }

  int best_book(const uint8_t* bins) const {
    using Errors = uint16_t __attribute__((vector_size(std::min<size_t>(32, sizeof(Vec)))));
    constexpr int kEach = sizeof(Errors) / 2;
    Errors parts[kBooks / kEach] = {};
    for (int i = 0; i < 32; ++i)
#pragma GCC unroll 8
      for (int part = 0; part < kBooks / kEach; ++part) parts[part] += load_as<Errors>(errors[bins[i]] + part * kEach);
    uint16_t totals[kBooks];
    std::memcpy(totals, parts, sizeof totals);
    uint32_t best = -1;
    for (int book = 0; book < kBooks; ++book) best = std::min<uint32_t>(best, totals[book] << 8 | book);
    return best & 0xff;
  }
};

// Encodes a rotated and padded row in 4 bits, and returns the factor that it was multiplied by.
float encode_nibbles(float* values, i64 width, const Search& search, uint8_t* row) {
  const i64 whole = padded(width);
  const float top = largest<false>(values, whole), deviation = std::sqrt(dot(values, values, whole) / width);
  const float factor = top < 1e-15f ? 0 : std::min(kLargest / top, kDeviation / deviation);
  for (i64 first = 0; first < whole; first += kUnit) {
    alignas(64) uint8_t bins[kUnit];
    for (i64 at = first; at < first + kUnit; at += kLanes)
      store(values + at, -vmax(-vmax(load(values + at) * (2 * factor), splat(-127)), splat(-127)));
    round_to_bytes(values + first, kUnit, 1, 128, reinterpret_cast<int8_t*>(bins));
    const int low = search.best_book(bins), high = search.best_book(bins + 32);
    for (int i = 0; i < 32; ++i) row[first / 2 + i] = search.nearest[low][bins[i]] | search.nearest[high][bins[32 + i]] << 4;
    row[whole / 2 + first / 32] = low, row[whole / 2 + first / 32 + 1] = high;
  }
  return top == top ? factor : top;
}

}  // namespace

// `weights` [rows, width] has floats or bf16, as `bytes` says. `codebooks` is null for 8 bits.
static void integer_encode(i64 threads, i64 rows, i64 width, const char* weights, i64 bytes, const float* factors,
                           i64 rotation, const uint8_t* codebooks, uint8_t* codes, float* scales) {
  const i64 whole = padded(width), row_bytes = Stored{codes, scales, codebooks, rows, width}.row_bytes();
  const std::vector<Search> search = codebooks ? std::vector{Search(codebooks)} : std::vector<Search>{};
  parallel_for(threads, rows, [=, &search](i64 row) {
    float* values = own_scratch.floats(whole);
    if (bytes == sizeof(Bf16)) multiplied(reinterpret_cast<const Bf16*>(weights) + row * width, factors, width, values);
    else multiplied(reinterpret_cast<const float*>(weights) + row * width, factors, width, values);
    hadamard(values, whole, rotation);
    uint8_t* own = codes + row * row_bytes;
    const float factor = codebooks ? encode_nibbles(values, width, search[0], own)
                                   : factor_for(values, whole, largest<false>(values, whole), kWeights);
    if (!codebooks) round_to_bytes(values, whole, factor, 128, reinterpret_cast<int8_t*>(own));
    scales[row] = factor == 0 ? 0 : 1 / (factor * rotation);
  });
}
KERNEL(integer_encode);
