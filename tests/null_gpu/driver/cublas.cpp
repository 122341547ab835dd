// Matrix products. Each checks its operands, and takes a place on its handle's stream.

// build.py leaves out the headers of these.
struct __half;
struct __nv_bfloat16;

#include <cublasLt.h>
#include <cublas_v2.h>

#include <initializer_list>
#include <map>

#include "driver.h"

using namespace null_gpu;

namespace {

struct Handles {
  std::map<cublasHandle_t, cudaStream_t> streams;
};

cublasStatus_t product(cudaStream_t stream, std::initializer_list<const void*> operands) {
  for (const void* operand : operands) {
    if (!check_pointer(operand, "a matrix product")) return CUBLAS_STATUS_INVALID_VALUE;
  }
  return enqueue(stream, "a matrix product") ? CUBLAS_STATUS_EXECUTION_FAILED
                                             : CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t product(cublasHandle_t handle, std::initializer_list<const void*> operands) {
  auto held = lock();
  return product(the<Handles>().streams[handle], operands);
}

}  // namespace

extern "C" {

cublasStatus_t cublasCreate(cublasHandle_t* handle) {
  *handle = new_handle<cublasHandle_t>();
  bool is_forbidden = forbid_in_capture("allocation in a capture", "cublasCreate");
  return is_forbidden ? CUBLAS_STATUS_NOT_INITIALIZED : CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasSetStream(cublasHandle_t handle, cudaStream_t stream) {
  auto held = lock();
  the<Handles>().streams[handle] = stream;
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasGemmEx(cublasHandle_t handle, cublasOperation_t, cublasOperation_t, int, int,
                            int, const void*, const void* a, cudaDataType, int, const void* b,
                            cudaDataType, int, const void*, void* c, cudaDataType, int,
                            cublasComputeType_t, cublasGemmAlgo_t) {
  return product(handle, {a, b, c});
}

cublasStatus_t cublasGemmStridedBatchedEx(cublasHandle_t handle, cublasOperation_t,
                                          cublasOperation_t, int, int, int, const void*,
                                          const void* a, cudaDataType, int, long long,
                                          const void* b, cudaDataType, int, long long, const void*,
                                          void* c, cudaDataType, int, long long, int,
                                          cublasComputeType_t, cublasGemmAlgo_t) {
  return product(handle, {a, b, c});
}

cublasStatus_t cublasSgemmEx(cublasHandle_t handle, cublasOperation_t, cublasOperation_t, int, int,
                             int, const float*, const void* a, cudaDataType, int, const void* b,
                             cudaDataType, int, const float*, void* c, cudaDataType, int) {
  return product(handle, {a, b, c});
}

cublasStatus_t cublasSgemm(cublasHandle_t handle, cublasOperation_t, cublasOperation_t, int, int,
                           int, const float*, const float* a, int, const float* b, int,
                           const float*, float* c, int) {
  return product(handle, {a, b, c});
}

cublasStatus_t cublasSgemmStridedBatched(cublasHandle_t handle, cublasOperation_t,
                                         cublasOperation_t, int, int, int, const float*,
                                         const float* a, int, long long, const float* b, int,
                                         long long, const float*, float* c, int, long long, int) {
  return product(handle, {a, b, c});
}

cublasStatus_t cublasSgemv(cublasHandle_t handle, cublasOperation_t, int, int, const float*,
                           const float* matrix, int, const float* x, int, const float*, float* y,
                           int) {
  return product(handle, {matrix, x, y});
}

cublasStatus_t cublasSdot(cublasHandle_t handle, int, const float* x, int, const float* y, int,
                          float* result) {
  return product(handle, {x, y, result});
}

cublasStatus_t cublasStrsm(cublasHandle_t handle, cublasSideMode_t, cublasFillMode_t,
                           cublasOperation_t, cublasDiagType_t, int, int, const float*,
                           const float* a, int, float* b, int) {
  return product(handle, {a, b});
}

cublasStatus_t cublasStrsmBatched(cublasHandle_t handle, cublasSideMode_t, cublasFillMode_t,
                                  cublasOperation_t, cublasDiagType_t, int, int, const float*,
                                  const float* const a[], int, float* const b[], int, int) {
  return product(handle, {a, b});
}

// ---- cuBLASLt, which torch uses for a product with a bias

cublasStatus_t cublasLtCreate(cublasLtHandle_t* handle) {
  *handle = new_handle<cublasLtHandle_t>();
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmulAlgoGetHeuristic(cublasLtHandle_t, cublasLtMatmulDesc_t,
                                              cublasLtMatrixLayout_t, cublasLtMatrixLayout_t,
                                              cublasLtMatrixLayout_t, cublasLtMatrixLayout_t,
                                              cublasLtMatmulPreference_t, int,
                                              cublasLtMatmulHeuristicResult_t results[],
                                              int* count) {
  results[0] = {};
  *count = 1;
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmul(cublasLtHandle_t, cublasLtMatmulDesc_t, const void*, const void* a,
                              cublasLtMatrixLayout_t, const void* b, cublasLtMatrixLayout_t,
                              const void*, const void*, cublasLtMatrixLayout_t, void* result,
                              cublasLtMatrixLayout_t, const cublasLtMatmulAlgo_t*, void*,
                              std::size_t, cudaStream_t stream) {
  return product(stream, {a, b, result});
}

}  // extern "C"
