// This header multiplies in bf16. Two bf16 values that are neighbours along a product's shared
// dimension fill one 32-bit lane, so such a product is laid out like an fp32 one of half the depth.
#pragma once

#include "simd.h"

using Bits = uint32_t __attribute__((vector_size(4 * kLanes)));

inline bool has_pair_instruction() {
#if defined(__AVX512F__)
  return __builtin_cpu_supports("avx512bf16");
#else
  return false;
#endif
}

// Returns c + a.high * b.high + a.low * b.low, for each lane's pairs. The AVX-512 build runs the
// instruction, which a caller must check for. The others emulate it, for the tests to compare with.
INLINE Vec madd_pairs(Vec a, Vec b, Vec c) {
#if defined(__AVX512F__)
  asm("vdpbf16ps %2, %1, %0" : "+v"(c) : "v"(a), "v"(b));
  return c;
#else
  c = madd((Vec)((Bits)a & 0xffff0000), (Vec)((Bits)b & 0xffff0000), c);
  return madd((Vec)((Bits)a << 16), (Vec)((Bits)b << 16), c);
#endif
}

template <bool kPairs>
INLINE Vec madd_as(Vec a, Vec b, Vec c) {
  if constexpr (kPairs) return madd_pairs(a, b, c);
  else return madd(a, b, c);
}

// Rounds each lane to the nearest bf16, ties to even, and returns its 16 bits.
INLINE Bits rounded_bits(Vec x) {
  const Bits nearest = ((Bits)x + 0x7fff + ((Bits)x >> 16 & 1)) >> 16;
  return x == x ? nearest : Bits{} + 0x7fc0;
}

INLINE void store(Bf16* to, Vec x, i64 count = kLanes) {
  using Narrow = uint16_t __attribute__((vector_size(2 * kLanes)));
  const Narrow narrow = __builtin_convertvector(rounded_bits(x), Narrow);
  if (count >= kLanes) std::memcpy(to, &narrow, sizeof narrow);
  else std::memcpy(to, &narrow, count * sizeof(Bf16));
}

// Rounds two rows' values, and pairs them lane by lane.
INLINE Vec paired(Vec first, Vec second) {
  return (Vec)(rounded_bits(first) | rounded_bits(second) << 16);
}

// Pairs the values of two rows that are bf16 already.
INLINE Vec paired(const Bf16* first, const Bf16* second, i64 count) {
  return (Vec)((Bits)load(first, count) >> 16 | (Bits)load(second, count));
}
