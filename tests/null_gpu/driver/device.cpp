// What the GPUs say about themselves. NULL_GPU_CARD names the card, and NULL_GPU_COUNT counts them.

#include <dlfcn.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <set>

#include "driver.h"

using namespace null_gpu;

namespace {

struct Card {
  const char* name;
  int capability;
  std::size_t mebibytes;  // as torch reports them
  int multiprocessors;
  int threads_per_multiprocessor;
  int shared_bytes_per_multiprocessor;
  int shared_bytes_per_block;  // for a kernel that opts in
  int l2_bytes;
};

constexpr Card H100 = {"Null H100", 90, 81000, 132, 2048, 228 << 10, 227 << 10, 50 << 20};
constexpr Card T4 = {"Null T4", 75, 15095, 40, 1024, 64 << 10, 64 << 10, 4 << 20};

const Card& card() {
  static const char* name = std::getenv("NULL_GPU_CARD");
  return name && !std::strcmp(name, "T4") ? T4 : H100;
}

int device_count() {
  const char* count = std::getenv("NULL_GPU_COUNT");
  return count ? std::atoi(count) : 1;
}

// The runtime numbers its attributes as the driver does.
int attribute(int which) {
  switch (which) {
    case cudaDevAttrMaxThreadsPerBlock:
    case cudaDevAttrMaxBlockDimX:
    case cudaDevAttrMaxBlockDimY: return 1024;
    case cudaDevAttrMaxBlockDimZ: return 64;
    case cudaDevAttrMaxGridDimX: return INT32_MAX;
    case cudaDevAttrMaxGridDimY:
    case cudaDevAttrMaxGridDimZ: return 65535;
    case cudaDevAttrWarpSize: return 32;
    case cudaDevAttrMaxBlocksPerMultiprocessor: return card().threads_per_multiprocessor / 64;
    case cudaDevAttrMaxRegistersPerBlock:
    case cudaDevAttrMaxRegistersPerMultiprocessor: return 65536;
    case cudaDevAttrClockRate:
    case cudaDevAttrMemoryClockRate: return 1500000;
    case cudaDevAttrGlobalMemoryBusWidth: return 5120;
    case cudaDevAttrMultiProcessorCount: return card().multiprocessors;
    case cudaDevAttrMaxThreadsPerMultiProcessor: return card().threads_per_multiprocessor;
    case cudaDevAttrL2CacheSize: return card().l2_bytes;
    case cudaDevAttrComputeCapabilityMajor: return card().capability / 10;
    case cudaDevAttrComputeCapabilityMinor: return card().capability % 10;
    case cudaDevAttrMaxSharedMemoryPerBlock: return 48 << 10;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin: return card().shared_bytes_per_block;
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor: return card().shared_bytes_per_multiprocessor;
    case cudaDevAttrUnifiedAddressing:
    case CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED:
    case CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED: return 1;
    default: return 0;
  }
}

struct Contexts {
  std::set<int> devices;
};

thread_local int device = 0;
const CUcontext THE_CONTEXT = reinterpret_cast<CUcontext>(16);

int unknown_entry_point() {
  fault("unknown call", "a function from cudaGetDriverEntryPointByVersion");
  return cudaErrorNotSupported;
}

}  // namespace

int null_gpu::current_device() { return device; }
int null_gpu::compute_capability() { return card().capability; }
std::size_t null_gpu::total_bytes() { return card().mebibytes << 20; }

void null_gpu::use_context() {
  auto held = lock();
  if (the<Contexts>().devices.insert(device).second) log("context %d", device);
}

extern "C" {

// ---- The runtime

cudaError_t cudaDriverGetVersion(int* version) {
  *version = CUDART_VERSION;
  return cudaSuccess;
}

cudaError_t cudaRuntimeGetVersion(int* version) { return cudaDriverGetVersion(version); }

cudaError_t cudaGetDeviceCount(int* count) {
  *count = device_count();
  return cudaSuccess;
}

cudaError_t cudaGetDevice(int* index) {
  *index = device;
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int index) {
  if (index < 0 || index >= device_count()) return cudaErrorInvalidDevice;
  device = index;
  use_context();  // as it does since CUDA 12
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr which, int) {
  *value = attribute(which);
  return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int) {
  *properties = {};
  std::strcpy(properties->name, card().name);
  properties->major = attribute(cudaDevAttrComputeCapabilityMajor);
  properties->minor = attribute(cudaDevAttrComputeCapabilityMinor);
  properties->totalGlobalMem = total_bytes();
  properties->multiProcessorCount = card().multiprocessors;
  properties->warpSize = attribute(cudaDevAttrWarpSize);
  properties->maxThreadsPerBlock = attribute(cudaDevAttrMaxThreadsPerBlock);
  properties->maxThreadsPerMultiProcessor = card().threads_per_multiprocessor;
  properties->maxBlocksPerMultiProcessor = attribute(cudaDevAttrMaxBlocksPerMultiprocessor);
  properties->sharedMemPerBlock = attribute(cudaDevAttrMaxSharedMemoryPerBlock);
  properties->sharedMemPerBlockOptin = card().shared_bytes_per_block;
  properties->sharedMemPerMultiprocessor = card().shared_bytes_per_multiprocessor;
  properties->regsPerBlock = attribute(cudaDevAttrMaxRegistersPerBlock);
  properties->regsPerMultiprocessor = attribute(cudaDevAttrMaxRegistersPerMultiprocessor);
  properties->l2CacheSize = card().l2_bytes;
  properties->unifiedAddressing = 1;
  for (int axis = 0; axis < 3; axis++) {
    properties->maxThreadsDim[axis] = attribute(cudaDevAttrMaxBlockDimX + axis);
    properties->maxGridSize[axis] = attribute(cudaDevAttrMaxGridDimX + axis);
  }
  return cudaSuccess;
}

cudaError_t cudaDeviceCanAccessPeer(int* can, int, int) {
  *can = 1;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetPCIBusId(char* text, int length, int index) {
  std::snprintf(text, length, "0000:%02x:00.0", index);
  return cudaSuccess;
}

const char* cudaGetErrorString(cudaError_t error) {
  return error == cudaErrorMemoryAllocation ? "out of memory" : "the null GPU refused a call";
}

const char* cudaGetErrorName(cudaError_t error) { return cudaGetErrorString(error); }

cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned,
                                             unsigned long long,
                                             cudaDriverEntryPointQueryResult* result) {
  *function = dlsym(RTLD_DEFAULT, name);
  if (!*function) *function = reinterpret_cast<void*>(unknown_entry_point);
  if (result) *result = cudaDriverEntryPointSuccess;
  return cudaSuccess;
}

// ---- The driver API

CUresult cuDriverGetVersion(int* version) { return CUresult(cudaDriverGetVersion(version)); }
CUresult cuDeviceGetCount(int* count) { return CUresult(cudaGetDeviceCount(count)); }
CUresult cuCtxGetDevice(CUdevice* index) { return CUresult(cudaGetDevice(index)); }

CUresult cuDeviceGet(CUdevice* handle, int index) {
  *handle = index;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute which, CUdevice) {
  *value = attribute(which);
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxGetState(CUdevice index, unsigned* flags, int* is_active) {
  auto held = lock();
  *flags = 0;
  *is_active = the<Contexts>().devices.count(index);
  return CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext* context) {
  *context = THE_CONTEXT;
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice) { return cuCtxGetCurrent(context); }

CUresult cuGetErrorString(CUresult error, const char** text) {
  *text = cudaGetErrorString(cudaError_t(error));
  return CUDA_SUCCESS;
}

// ---- NVML, whose header no pip package of torch has

int nvmlDeviceGetCount_v2(int* count) { return cudaGetDeviceCount(count); }

int nvmlDeviceGetComputeRunningProcesses(void*, unsigned* count, void*) {
  *count = 0;
  return 0;
}

}  // extern "C"
