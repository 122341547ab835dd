// Python calls the kernels by packing calls into a program of 8-byte words, which `run` executes. A
// single call and a whole recorded decode step both take this path.
#pragma once

#include <cstdint>
#include <type_traits>
#include <utility>

#define EXPORT extern "C" __attribute__((visibility("default")))

// As a kernel's last parameter, a Tail is a count, and then that many records of words.
template <class Record>
struct Tail {
  int64_t count;
  const Record* records;
};

// A call is packed as its function, its number of arguments, and then the arguments.
union Word {
  void (*function)(const Word*);
  int64_t whole;
  double real;
  void* address;

  template <class T>
  T as() const {
    if constexpr (std::is_pointer_v<T>) return static_cast<T>(address);
    else if constexpr (std::is_floating_point_v<T>) return real;
    else if constexpr (std::is_class_v<T>) return {whole, reinterpret_cast<decltype(T::records)>(this + 1)};
    else return whole;
  }
};

struct Entry {
  void (*function)(const Word*);
  const char* format;  // the arguments' types, as a format for Python's `struct`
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
