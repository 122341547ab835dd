// This program runs the kernels of a library for a test in another process, which may be on another
// architecture. Each request on stdin is a call and the memory that it points to. The reply on
// stdout is that memory afterwards. tests/helpers/toolchains.py is the other side.
#include <dlfcn.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <vector>

#include "program.h"

static void read_into(void* to, size_t bytes) {
  if (std::fread(to, 1, bytes, stdin) != bytes) std::exit(0);
}

static int64_t read_number() {
  int64_t number;
  read_into(&number, sizeof number);
  return number;
}

static std::vector<char> read_block() {
  std::vector<char> block(read_number());
  read_into(block.data(), block.size());
  return block;
}

int main(int, char** arguments) {
  void* library = dlopen(arguments[1], RTLD_NOW);
  if (!library) return std::fputs(dlerror(), stderr), 1;
  for (;;) {
    const std::vector<char> name = read_block();
    const auto* entry = static_cast<const Entry*>(dlsym(library, name.data()));
    std::vector<std::vector<char>> blocks(read_number());
    for (auto& block : blocks) block = read_block();
    std::vector<Word> words(read_number());
    for (size_t i = 0; i < words.size(); ++i) {
      // An argument is a block's index and an offset, or -1 for a whole or -2 for a real, and its value as both.
      const int64_t block = read_number(), whole = read_number();
      double real;
      read_into(&real, sizeof real);
      if (block >= 0) words[i].address = blocks[block].data() + whole;
      else if (i < std::strlen(entry->format) ? entry->format[i] == 'd' : block == -2) words[i].real = real;
      else words[i].whole = whole;
    }
    entry->function(words.data());
    for (const auto& block : blocks) std::fwrite(block.data(), 1, block.size(), stdout);
    std::fflush(stdout);
  }
}
