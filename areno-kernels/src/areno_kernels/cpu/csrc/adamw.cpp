// This kernel clips the gradient, applies AdamW and clears the gradient, in one pass over memory.
#include "pairs.h"

// `rounded`, unless it is null, gets the new parameters in bf16.
static void adamw(i64 threads, i64 size, float* param, float* grad, float* exp_avg,
                  float* exp_avg_sq, Bf16* rounded, i64 step, double lr, double beta1, double beta2,
                  double eps, double weight_decay, float grad_scale) {
  constexpr i64 kChunk = 1 << 12;
  const float keep = 1 - lr * weight_decay, rate = lr / (1 - std::pow(beta1, step));
  const float unbias = 1 / std::sqrt(1 - std::pow(beta2, step)), floor = eps;
  const float old1 = beta1, new1 = 1 - beta1, old2 = beta2, new2 = 1 - beta2;
  parallel_for(size > kChunk ? threads : 1, ceil_div(size, kChunk), [=](i64 chunk) {
    each_vector(std::min(kChunk, size - chunk * kChunk), [&](i64 i, i64 n) {
      const i64 at = chunk * kChunk + i;
      const Vec g = load(grad + at, n) * grad_scale;
      const Vec m = load(exp_avg + at, n) * old1 + g * new1;
      const Vec s = load(exp_avg_sq + at, n) * old2 + g * g * new2;
      const Vec updated = load(param + at, n) * keep - rate * m / (vsqrt(s) * unbias + floor);
      store(param + at, updated, n);
      if (rounded) store(rounded + at, updated, n);
      store(exp_avg + at, m, n);
      store(exp_avg_sq + at, s, n);
      store(grad + at, Vec{}, n);
    });
  });
}
KERNEL(adamw);
