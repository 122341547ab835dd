// Convolutions, with which a vision tower embeds patches. They use cuDNN's older, simpler API.

#include <cudnn.h>

#include <initializer_list>
#include <map>

#include "driver.h"

using namespace null_gpu;

namespace {

struct Convolutions {
  std::map<cudnnHandle_t, cudaStream_t> streams;
};

cudnnStatus_t convolve(cudnnHandle_t handle, std::initializer_list<const void*> operands) {
  auto held = lock();
  for (const void* operand : operands) {
    if (!check_pointer(operand, "a convolution")) return CUDNN_STATUS_BAD_PARAM;
  }
  bool has_failed = enqueue(the<Convolutions>().streams[handle], "a convolution");
  return has_failed ? CUDNN_STATUS_EXECUTION_FAILED : CUDNN_STATUS_SUCCESS;
}

// Offers one algorithm, which needs no workspace.
template <typename Result>
cudnnStatus_t offer(int* count, Result* results) {
  *count = 1;
  results[0] = {};
  return CUDNN_STATUS_SUCCESS;
}

}  // namespace

extern "C" {

std::size_t cudnnGetVersion() { return CUDNN_VERSION; }

cudnnStatus_t cudnnGetProperty(libraryPropertyType which, int* value) {
  *value = which == MAJOR_VERSION   ? CUDNN_MAJOR
           : which == MINOR_VERSION ? CUDNN_MINOR
                                    : CUDNN_PATCHLEVEL;
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnCreate(cudnnHandle_t* handle) {
  *handle = new_handle<cudnnHandle_t>();
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnSetStream(cudnnHandle_t handle, cudaStream_t stream) {
  auto held = lock();
  the<Convolutions>().streams[handle] = stream;
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnGetConvolutionForwardAlgorithm_v7(cudnnHandle_t, cudnnTensorDescriptor_t,
                                                     cudnnFilterDescriptor_t,
                                                     cudnnConvolutionDescriptor_t,
                                                     cudnnTensorDescriptor_t, int, int* count,
                                                     cudnnConvolutionFwdAlgoPerf_t* results) {
  return offer(count, results);
}

cudnnStatus_t cudnnGetConvolutionBackwardFilterAlgorithm_v7(
    cudnnHandle_t, cudnnTensorDescriptor_t, cudnnTensorDescriptor_t, cudnnConvolutionDescriptor_t,
    cudnnFilterDescriptor_t, int, int* count, cudnnConvolutionBwdFilterAlgoPerf_t* results) {
  return offer(count, results);
}

cudnnStatus_t cudnnConvolutionForward(cudnnHandle_t handle, const void*, cudnnTensorDescriptor_t,
                                      const void* input, cudnnFilterDescriptor_t,
                                      const void* weight, cudnnConvolutionDescriptor_t,
                                      cudnnConvolutionFwdAlgo_t, void*, std::size_t, const void*,
                                      cudnnTensorDescriptor_t, void* output) {
  return convolve(handle, {input, weight, output});
}

cudnnStatus_t cudnnConvolutionBackwardFilter(cudnnHandle_t handle, const void*,
                                             cudnnTensorDescriptor_t, const void* input,
                                             cudnnTensorDescriptor_t, const void* output_gradient,
                                             cudnnConvolutionDescriptor_t,
                                             cudnnConvolutionBwdFilterAlgo_t, void*, std::size_t,
                                             const void*, cudnnFilterDescriptor_t, void* gradient) {
  return convolve(handle, {input, output_gradient, gradient});
}

}  // extern "C"
