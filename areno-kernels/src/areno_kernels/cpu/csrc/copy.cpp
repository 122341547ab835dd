// These kernels copy rows between activations, which are fp32, and stores, which may be bf16.
#include "pairs.h"

namespace {

template <class From, class To>
INLINE void convert(i64 dim, const From* from, To* to) {
  each_vector(dim, [&](i64 i, i64 n) { store(to + i, load(from + i, n), n); });
}

// Calls body with `memory` as a pointer to its elements, which have `bytes` each.
template <class Body>
void with_elements(char* memory, i64 bytes, Body body) {
  if (bytes == sizeof(Bf16)) body(reinterpret_cast<Bf16*>(memory));
  else body(reinterpret_cast<float*>(memory));
}

}  // namespace

// x is [tokens, heads, dim], and may be a slice of a wider tensor. Tokens share a slot only if
// nothing reads it, as a padded step's tokens do.
static void write_cache(i64 threads, i64 tokens, i64 heads, i64 dim, const float* x,
                        i64 token_stride, i64 head_stride, const i64* slots, char* store,
                        i64 store_bytes) {
  with_elements(store, store_bytes, [&](auto* stored) {
    parallel_for(threads_for(tokens * heads * dim, threads), tokens, [=](i64 token) {
      for (i64 head = 0; head < heads; ++head)
        convert(dim, x + token * token_stride + head * head_stride,
                stored + (slots[token] * heads + head) * dim);
    });
  });
}
KERNEL(write_cache);

// Copies the rows `slots` of store[slots, dim] to y[tokens, dim].
static void read_rows(i64 threads, i64 tokens, i64 dim, const i64* slots, char* store,
                      i64 store_bytes, float* y) {
  with_elements(store, store_bytes, [&](const auto* stored) {
    parallel_for(threads_for(tokens * dim, threads), tokens,
                 [=](i64 token) { convert(dim, stored + slots[token] * dim, y + token * dim); });
  });
}
KERNEL(read_rows);

// Rounds x[rows, dim] in place, to values that bf16 can hold.
static void round_to_bf16(i64 threads, i64 rows, i64 dim, float* x) {
  parallel_for(threads_for(rows * dim, std::min(rows, threads)), rows, [=](i64 row) {
    float* own = x + row * dim;
    each_vector(dim, [&](i64 i, i64 n) { store(own + i, (Vec)(rounded_bits(load(own + i, n)) << 16), n); });
  });
}
KERNEL(round_to_bf16);
