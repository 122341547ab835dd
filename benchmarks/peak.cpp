// This program prints the processor's peak operations a second. Every thread runs chains of
// multiply-adds that touch no memory, and the best of several turns counts. They are in fp32, or in
// bf16 if the program is built with -DBF16 and the processor has the instruction.
#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <thread>
#include <vector>

#if defined(__AVX512F__)
constexpr int kLanes = 16;
#elif defined(__AVX__)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif
using Vec = float __attribute__((vector_size(4 * kLanes)));

constexpr int kChains = 14;  // enough to hide a multiply-add's latency, and all in registers
constexpr long kRounds = 100'000'000;
volatile float input = 0.5f, output;

#if defined(BF16) && defined(__AVX512BF16__)
constexpr int kProducts = 2 * kLanes;
void step(Vec& sum, Vec factor) { asm("vdpbf16ps %1, %1, %0" : "+v"(sum) : "v"(factor)); }
#else
constexpr int kProducts = kLanes;
void step(Vec& sum, Vec factor) { sum = sum * factor + factor; }
#endif

void multiply_and_add() {
  const Vec factor = Vec{} + input;
  Vec sums[kChains];
#pragma GCC unroll 14
  for (Vec& sum : sums) sum = Vec{} + input;
  for (long round = 0; round < kRounds; ++round)
#pragma GCC unroll 14
    for (Vec& sum : sums) step(sum, factor);
  Vec total{};
#pragma GCC unroll 14
  for (const Vec& sum : sums) total += sum;
  for (int lane = 0; lane < kLanes; ++lane) output = total[lane];
}

int main(int, char** arguments) {
  const int count = std::atoi(arguments[1]);
  double best = 0;
  for (int turn = 0; turn < 5; ++turn) {
    const auto start = std::chrono::steady_clock::now();
    std::vector<std::thread> threads;
    for (int i = 0; i < count; ++i) threads.emplace_back(multiply_and_add);
    for (std::thread& thread : threads) thread.join();
    const std::chrono::duration<double> took = std::chrono::steady_clock::now() - start;
    best = std::max(best, 2.0 * kProducts * kChains * kRounds * count / took.count());
  }
  std::printf("%g\n", best);
}
