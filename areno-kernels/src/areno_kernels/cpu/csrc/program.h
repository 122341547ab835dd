// How Python calls the kernels: it packs calls into a program of 8-byte words, and `run` makes
// them. One call and a whole recorded decode step go the same way.
#pragma once

#include <cstdint>
#include <type_traits>
#include <utility>

#define EXPORT extern "C" __attribute__((visibility("default")))

// A call is its function, the count of its arguments, and those.
union Word {
  void (*function)(const Word*);
  int64_t whole;
  double real;
  void* address;

  template <class T>
  T as() const {
    if constexpr (std::is_pointer_v<T>) return static_cast<T>(address);
    else if constexpr (std::is_floating_point_v<T>) return real;
    else return whole;
  }
};

struct Entry {
  void (*function)(const Word*);
  const char* format;  // of its arguments, for Python's `struct`
};

template <auto kernel>
struct Packed;

template <class... Arguments, void (*kernel)(Arguments...)>
struct Packed<kernel> {
  static constexpr char format[] = {(std::is_floating_point_v<Arguments> ? 'd' : 'q')..., 0};

  static void call(const Word* words) { spread(words, std::index_sequence_for<Arguments...>{}); }

  template <std::size_t... places>
  static void spread(const Word* words, std::index_sequence<places...>) {
    kernel(words[places].template as<Arguments>()...);
  }
};

#define KERNEL(name) EXPORT const Entry areno_##name{Packed<name>::call, Packed<name>::format}
