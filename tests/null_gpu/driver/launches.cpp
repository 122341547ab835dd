// Kernel launches: torch's through the runtime, and Triton's through the driver API.

#include <cstring>
#include <utility>

#include "driver.h"

using namespace null_gpu;

namespace {

constexpr unsigned MAX_THREADS = 1024;

// What `kernel<<<grid, block, shared_bytes, stream>>>` pushes, and the kernel's host stub pops.
thread_local struct {
  dim3 grid, block;
  std::size_t shared_bytes;
  cudaStream_t stream;
} configuration;

thread_local cudaError_t last_error = cudaSuccess;

cudaError_t launch(const char* kernel, dim3 grid, dim3 block, cudaStream_t stream) {
  bool fits = grid.x && grid.y && grid.z && grid.x <= INT32_MAX && grid.y <= 65535 &&
              grid.z <= 65535 && block.x * block.y * block.z <= MAX_THREADS;
  if (fits) return enqueue(stream, kernel);
  fault("bad grid", std::string(kernel) + " on " + std::to_string(grid.x) + " x " +
                        std::to_string(grid.y) + " x " + std::to_string(grid.z));
  return cudaErrorInvalidConfiguration;
}

// A function's handle is its name.
const char* name_of(CUfunction function) { return reinterpret_cast<const char*>(function); }

}  // namespace

extern "C" {

// ---- What nvcc's generated code calls

void** __cudaRegisterFatBinary(void*) {
  static void* handle;
  return &handle;
}

cudaError_t __cudaGetKernel(const void** kernel, const void* function) {
  *kernel = function;
  return cudaSuccess;
}

unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, std::size_t shared_bytes,
                                     cudaStream_t stream) {
  configuration = {grid, block, shared_bytes, stream};
  return 0;
}

cudaError_t __cudaPopCallConfiguration(dim3* grid, dim3* block, std::size_t* shared_bytes,
                                       cudaStream_t* stream) {
  *grid = configuration.grid;
  *block = configuration.block;
  *shared_bytes = configuration.shared_bytes;
  *stream = configuration.stream;
  return cudaSuccess;
}

cudaError_t __cudaLaunchKernel(const void* kernel, dim3 grid, dim3 block, void** arguments,
                               std::size_t shared_bytes, cudaStream_t stream) {
  return cudaLaunchKernel(kernel, grid, block, arguments, shared_bytes, stream);
}

// ---- The runtime. The layout of these kernels' arguments is unknown, so no pointer is checked.

cudaError_t cudaLaunchKernel(const void*, dim3 grid, dim3 block, void**, std::size_t,
                             cudaStream_t stream) {
  return last_error = launch("a kernel of torch", grid, block, stream);
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* config, const void* kernel,
                                void** arguments) {
  return cudaLaunchKernel(kernel, config->gridDim, config->blockDim, arguments, 0, config->stream);
}

cudaError_t cudaGetLastError() { return std::exchange(last_error, cudaSuccess); }
cudaError_t cudaPeekAtLastError() { return last_error; }

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void*) {
  *attributes = {};
  attributes->maxThreadsPerBlock = MAX_THREADS;
  attributes->numRegs = 32;
  attributes->ptxVersion = attributes->binaryVersion = compute_capability();
  attributes->maxDynamicSharedSizeBytes = 48 << 10;
  return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks, const void*, int,
                                                                   std::size_t, unsigned) {
  *blocks = 2;
  return cudaSuccess;
}

// ---- The driver API

CUresult cuModuleLoadData(CUmodule* module, const void*) {
  *module = new_handle<CUmodule>();
  return CUresult(forbid_in_capture("allocation in a capture", "loading a kernel"));
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule, const char* name) {
  log("kernel %s", name);
  *function = reinterpret_cast<CUfunction>(strdup(name));
  return CUDA_SUCCESS;
}

CUresult cuFuncGetAttribute(int* value, CUfunction_attribute which, CUfunction) {
  *value = which == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? MAX_THREADS : 0;
  return CUDA_SUCCESS;
}

CUresult cuLaunchKernel(CUfunction function, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                        unsigned block_x, unsigned block_y, unsigned block_z, unsigned,
                        CUstream stream, void**, void**) {
  dim3 grid(grid_x, grid_y, grid_z), block(block_x, block_y, block_z);
  return CUresult(launch(name_of(function), grid, block, stream));
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction function, void**, void**) {
  dim3 grid(config->gridDimX, config->gridDimY, config->gridDimZ);
  dim3 block(config->blockDimX, config->blockDimY, config->blockDimZ);
  return CUresult(launch(name_of(function), grid, block, config->hStream));
}

}  // extern "C"
