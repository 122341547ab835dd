// The log that all processes of a run share, and the driver's lock.

#include <fcntl.h>
#include <unistd.h>

#include <atomic>
#include <cstdarg>
#include <cstdio>
#include <cstdlib>

#include "driver.h"

namespace null_gpu {

std::unique_lock<std::recursive_mutex> lock() {
  return std::unique_lock(the<std::recursive_mutex>());
}

std::uintptr_t next_handle() {
  static std::atomic<std::uintptr_t> last = 0x1000;
  return last += 16;
}

void log(const char* format, ...) {
  static const char* path = std::getenv("NULL_GPU_LOG");
  static int file = path ? open(path, O_WRONLY | O_APPEND | O_CREAT | O_CLOEXEC, 0644) : 2;
  char text[400];
  va_list arguments;
  va_start(arguments, format);
  std::vsnprintf(text, sizeof text, format, arguments);
  va_end(arguments);
  // One write, so that the lines of several ranks do not mix.
  std::string line = "[null-gpu " + std::to_string(getpid()) + "] " + text + "\n";
  if (write(file, line.data(), line.size()) < 0) std::abort();
}

void fault(const char* rule, const std::string& detail) {
  log("fault %s: %s", rule, detail.c_str());
}

}  // namespace null_gpu

// Every function that torch or Triton imports, and that the driver neither defines nor lists in
// no_ops.txt, calls this. Otherwise it would reach NVIDIA's library, or pass with no check.
extern "C" int null_gpu_unknown_call(const char* name) {
  null_gpu::fault("unknown call", name);
  return cudaErrorNotSupported;
}
