// Device memory, which is address space that the host cannot read, and pinned host memory.

#include <sys/mman.h>

#include <map>

#include "driver.h"

using namespace null_gpu;

namespace {

constexpr std::size_t GRANULARITY = 2 << 20;
constexpr std::size_t CONTEXT_BYTES = 600 << 20;  // what a context and its modules take

struct Range {
  std::size_t size;
  int device;
};
using Ranges = std::map<Address, Range>;  // by where each starts

// Counts bytes, and logs each new peak.
struct Meter {
  const char* name;
  std::size_t bytes = 0, peak = 0;

  void add(std::size_t size) {
    bytes += size;
    if (bytes > peak) log("%s %zu", name, peak = bytes);
  }
};

struct Memory {
  Ranges mapped, pinned, segments;  // a segment is reserved, and its parts are mapped on demand
  std::map<CUmemGenericAllocationHandle, std::size_t> physical;
  Meter on_device{"device_peak"}, on_host{"pinned_peak"};
};

Memory& memory() { return the<Memory>(); }

const Ranges::value_type* find(const Ranges& ranges, Address address) {
  auto after = ranges.upper_bound(address);
  if (after == ranges.begin()) return nullptr;
  const auto& range = *--after;
  return address < range.first + range.second.size ? &range : nullptr;
}

// Device addresses are never unmapped from the process, so none is given out twice. A graph that
// counts on getting an old address back then fails every time, and not only by bad luck.
Address reserve(std::size_t size) {
  int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
  Address start = Address(mmap(nullptr, size + GRANULARITY, PROT_NONE, flags, -1, 0));
  return (start + GRANULARITY - 1) / GRANULARITY * GRANULARITY;
}

std::size_t free_bytes() { return total_bytes() - CONTEXT_BYTES - memory().on_device.bytes; }

bool take(std::size_t size) {
  use_context();
  if (size > free_bytes()) {
    log("out_of_memory %zu", size);
    return false;
  }
  memory().on_device.add(size);
  return true;
}

}  // namespace

bool null_gpu::is_on_device(Address address) {
  auto held = lock();
  return find(memory().mapped, address);
}

bool null_gpu::is_in_expandable_segment(Address address) {
  auto held = lock();
  return find(memory().segments, address);
}

bool null_gpu::check_pointer(const void* pointer, const char* user) {
  auto held = lock();
  const auto* range = find(memory().mapped, Address(pointer));
  if (!range) {
    fault(is_in_expandable_segment(Address(pointer)) ? "stale address" : "host pointer", user);
    return false;
  }
  if (range->second.device != current_device()) {
    fault("pointer to another GPU", user);
    return false;
  }
  note_in_capture(Address(pointer));
  return true;
}

extern "C" {

cudaError_t cudaMemGetInfo(std::size_t* free, std::size_t* total) {
  auto held = lock();
  use_context();
  *free = free_bytes();
  *total = total_bytes();
  return cudaSuccess;
}

cudaError_t cudaMalloc(void** pointer, std::size_t size) {
  auto held = lock();
  if (auto error = forbid_in_capture("allocation in a capture", "cudaMalloc")) return error;
  if (!take(size)) return cudaErrorMemoryAllocation;
  *pointer = reinterpret_cast<void*>(reserve(size));
  memory().mapped[Address(*pointer)] = {size, current_device()};
  return cudaSuccess;
}

cudaError_t cudaFree(void* pointer) {
  auto held = lock();
  if (auto error = forbid_in_capture("allocation in a capture", "cudaFree")) return error;
  if (auto freed = memory().mapped.extract(Address(pointer))) {
    memory().on_device.bytes -= freed.mapped().size;
  }
  return cudaSuccess;
}

// ---- Pinned memory

cudaError_t cudaHostRegister(void* pointer, std::size_t size, unsigned) {
  auto held = lock();
  if (auto error = forbid_in_capture("allocation in a capture", "pinning")) return error;
  use_context();
  memory().pinned[Address(pointer)] = {size, current_device()};
  memory().on_host.add(size);
  return cudaSuccess;
}

cudaError_t cudaHostUnregister(void* pointer) {
  auto held = lock();
  auto freed = memory().pinned.extract(Address(pointer));
  if (!freed) return cudaErrorHostMemoryNotRegistered;
  memory().on_host.bytes -= freed.mapped().size;
  return cudaSuccess;
}

cudaError_t cudaHostAlloc(void** pointer, std::size_t size, unsigned flags) {
  *pointer = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (*pointer == MAP_FAILED) return cudaErrorMemoryAllocation;
  return cudaHostRegister(*pointer, size, flags);
}

cudaError_t cudaFreeHost(void* pointer) {
  auto held = lock();
  if (const auto* range = find(memory().pinned, Address(pointer))) {
    munmap(pointer, range->second.size);
  }
  return cudaHostUnregister(pointer);
}

// ---- Virtual memory, of which torch makes its expandable segments

CUresult cuMemGetAllocationGranularity(std::size_t* granularity, const CUmemAllocationProp*,
                                       CUmemAllocationGranularity_flags) {
  *granularity = GRANULARITY;
  return CUDA_SUCCESS;
}

CUresult cuMemAddressReserve(CUdeviceptr* start, std::size_t size, std::size_t, CUdeviceptr,
                             unsigned long long) {
  auto held = lock();
  *start = reserve(size);
  memory().segments[*start] = {size, current_device()};
  return CUDA_SUCCESS;
}

CUresult cuMemCreate(CUmemGenericAllocationHandle* handle, std::size_t size,
                     const CUmemAllocationProp*, unsigned long long) {
  auto held = lock();
  if (!take(size)) return CUDA_ERROR_OUT_OF_MEMORY;
  *handle = new_handle<CUmemGenericAllocationHandle>();
  memory().physical[*handle] = size;
  return CUDA_SUCCESS;
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
  auto held = lock();
  auto freed = memory().physical.extract(handle);
  if (!freed) return CUDA_ERROR_INVALID_VALUE;
  memory().on_device.bytes -= freed.mapped();
  return CUDA_SUCCESS;
}

CUresult cuMemMap(CUdeviceptr start, std::size_t size, std::size_t, CUmemGenericAllocationHandle,
                  unsigned long long) {
  auto held = lock();
  memory().mapped[start] = {size, current_device()};
  return CUDA_SUCCESS;
}

// torch calls this once after it has grown a segment, so the segment's size is logged here.
CUresult cuMemSetAccess(CUdeviceptr start, std::size_t, const CUmemAccessDesc*, std::size_t) {
  auto held = lock();
  const auto* segment = find(memory().segments, start);
  if (!segment) return CUDA_ERROR_INVALID_VALUE;
  auto end = memory().mapped.lower_bound(segment->first + segment->second.size);
  std::size_t bytes = 0;
  for (auto part = memory().mapped.lower_bound(segment->first); part != end; ++part) {
    bytes += part->second.size;
  }
  log("segment %zx %zu", segment->first, bytes);
  return CUDA_SUCCESS;
}

CUresult cuMemUnmap(CUdeviceptr start, std::size_t size) {
  auto held = lock();
  Ranges& mapped = memory().mapped;
  mapped.erase(mapped.lower_bound(start), mapped.lower_bound(start + size));
  return CUDA_SUCCESS;
}

// ---- Questions about pointers

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* pointer) {
  auto held = lock();
  *attributes = {};
  if (const auto* range = find(memory().mapped, Address(pointer))) {
    attributes->type = cudaMemoryTypeDevice;
    attributes->device = range->second.device;
  } else if (find(memory().pinned, Address(pointer))) {
    attributes->type = cudaMemoryTypeHost;
  }
  return cudaSuccess;
}

// Triton's launcher asks this of each tensor that it gives to a kernel.
CUresult cuPointerGetAttribute(void* value, CUpointer_attribute which, CUdeviceptr pointer) {
  if (which != CU_POINTER_ATTRIBUTE_DEVICE_POINTER) {
    fault("unknown call", "cuPointerGetAttribute of attribute " + std::to_string(which));
    return CUDA_ERROR_NOT_SUPPORTED;
  }
  *static_cast<CUdeviceptr*>(value) = pointer;
  bool is_valid = check_pointer(reinterpret_cast<void*>(pointer), "a Triton kernel");
  return is_valid ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

}  // extern "C"
