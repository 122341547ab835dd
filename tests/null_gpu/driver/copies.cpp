// Copies. The device holds no values, so what the host reads from it is made up.

#include <algorithm>
#include <cstdlib>
#include <cstring>

#include "driver.h"

using namespace null_gpu;

namespace {

constexpr std::size_t LARGEST_RESULT = 1 << 20;  // a larger read is of weights or their state

// Each 8 bytes get a random number below 256. As floats that is finite and all but zero. As an
// int64 it is a token, and token 0 ends a reply. A shorter read is 1: `true`, or a count.
void make_up(void* target, std::size_t size) {
  static const std::uint64_t least = std::getenv("NULL_GPU_ENDLESS_REPLIES") ? 1 : 0;
  static std::uint64_t state = 1;
  auto held = lock();
  std::memset(target, 0, size);
  if (size < 8) *static_cast<char*>(target) = 1;
  if (size > LARGEST_RESULT) return;
  for (std::size_t offset = 0; offset + 8 <= size; offset += 8) {
    state = state * 6364136223846793005u + 1442695040888963407u;  // Knuth's generator
    std::uint64_t value = std::max(state >> 56, least);
    std::memcpy(static_cast<char*>(target) + offset, &value, 8);
  }
}

}  // namespace

extern "C" {

cudaError_t cudaMemcpyAsync(void* target, const void* source, std::size_t size, cudaMemcpyKind kind,
                            cudaStream_t stream) {
  if (!size) return cudaSuccess;
  if (kind == cudaMemcpyDefault) {
    kind = !is_on_device(Address(target))   ? cudaMemcpyDeviceToHost
           : !is_on_device(Address(source)) ? cudaMemcpyHostToDevice
                                            : cudaMemcpyDeviceToDevice;
  }
  // CUDA allows this with pinned memory, but each replay would copy whatever lies there by then.
  if (is_capturing() && kind != cudaMemcpyDeviceToDevice) {
    fault("host copy in a capture", std::to_string(size) + " bytes");
    return cudaErrorStreamCaptureUnsupported;
  }
  if (kind != cudaMemcpyHostToDevice && !check_pointer(source, "a copy's source")) {
    return cudaErrorInvalidValue;
  }
  if (kind == cudaMemcpyDeviceToHost) {
    make_up(target, size);
  } else if (!check_pointer(target, "a copy's target")) {
    return cudaErrorInvalidValue;
  }
  return enqueue(stream, "a copy");
}

cudaError_t cudaMemcpy(void* target, const void* source, std::size_t size, cudaMemcpyKind kind) {
  return cudaMemcpyAsync(target, source, size, kind, nullptr);
}

cudaError_t cudaMemsetAsync(void* target, int, std::size_t size, cudaStream_t stream) {
  if (size && !check_pointer(target, "a memset")) return cudaErrorInvalidValue;
  return enqueue(stream, "a memset");
}

}  // extern "C"
