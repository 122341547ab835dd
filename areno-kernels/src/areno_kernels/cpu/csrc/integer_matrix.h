// This header reads the stored bytes of an integer matrix, whose layout `IntegerMatrix` gives.
#pragma once

#include "integer_tile.h"

struct Stored {
  const uint8_t* codes;
  const float* scales;
  const uint8_t* codebooks;  // [64, 16], or null for 8-bit codes
  i64 height, width;

  i64 row_bytes() const { return codebooks ? padded(width) / kUnit * 34 : padded(width); }
  const uint8_t* row(i64 index) const { return codes + index * row_bytes(); }

  Stored expert(i64 index) const {
    return {row(index * height), scales + index * height, codebooks, height, width};
  }

  // Writes `count` 8-bit codes of a row, from the column `first` on. Both are multiples of kUnit.
  INLINE void read(i64 index, i64 first, i64 count, uint8_t* to) const {
    if (!codebooks) return void(std::memcpy(to, row(index) + first, count));
    const uint8_t *nibbles = row(index) + first / 2, *books = row(index) + padded(width) / 2 + first / 32;
    for (const uint8_t* end = to + count; to < end; to += kUnit, nibbles += 32, books += 2) {
      const uint8_t *low = codebooks + 16 * books[0], *high = codebooks + 16 * books[1];
#if defined(__AVX2__)
      const __m256i both = load_as<__m256i>(nibbles), mask = _mm256_set1_epi8(15);
      const auto look_up = [=](const uint8_t* book, __m256i places, uint8_t* values) {
        const __m256i table = _mm256_broadcastsi128_si256(load_as<__m128i>(book));
        _mm256_storeu_si256(reinterpret_cast<__m256i*>(values), _mm256_shuffle_epi8(table, places & mask));
      };
      look_up(low, both, to), look_up(high, _mm256_srli_epi16(both, 4), to + 32);
#elif defined(__aarch64__)
      for (int half = 0; half < 32; half += 16) {
        const uint8x16_t both = vld1q_u8(nibbles + half);
        vst1q_u8(to + half, vqtbl1q_u8(vld1q_u8(low), vandq_u8(both, vdupq_n_u8(15))));
        vst1q_u8(to + 32 + half, vqtbl1q_u8(vld1q_u8(high), vshrq_n_u8(both, 4)));
      }
#else
      for (int i = 0; i < 32; ++i) to[i] = low[nibbles[i] & 15], to[32 + i] = high[nibbles[i] >> 4];
#endif
    }
  }

  // Writes kUnit columns from `first` on, of `count` rows from `top` on, as the rows of `to`.
  void read_transposed(i64 top, i64 count, i64 first, uint8_t* to, i64 stride) const {
    using Line = uint8_t __attribute__((vector_size(16)));
    for (i64 done = 0; done < padded(count); done += 16) {
      alignas(64) uint8_t block[16][kUnit];
      for (i64 i = 0; i < 16; ++i) {  // rows past the end meet inputs of zero
        const i64 index = top + std::min(done + i, count - 1);
        __builtin_prefetch(row(index + 32) + (codebooks ? first / 2 : first));
        if (codebooks) __builtin_prefetch(row(index + 32) + padded(width) / 2 + first / 32);
        read(index, first, kUnit, block[i]);
      }
      for (i64 col = 0; col < kUnit; col += 16) {
        Line lines[16], next[16];
        for (int i = 0; i < 16; ++i) lines[i] = load_as<Line>(block[i] + col);
#pragma GCC unroll 4
        for (int pass = 0; pass < 4; ++pass) {  // four perfect shuffles transpose the square
#pragma GCC unroll 8
          for (int i = 0; i < 8; ++i) {
            const Line a = lines[i], b = lines[i + 8];
            next[2 * i] = __builtin_shufflevector(a, b, 0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
            next[2 * i + 1] = __builtin_shufflevector(a, b, 8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31);
          }
#pragma GCC unroll 16
          for (int i = 0; i < 16; ++i) lines[i] = next[i];
        }
#pragma GCC unroll 16
        for (int i = 0; i < 16; ++i) std::memcpy(to + (col + i) * stride + done, lines + i, sizeof(Line));
      }
    }
  }
};
