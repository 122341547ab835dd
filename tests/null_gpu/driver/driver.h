// The null GPU's driver. It is preloaded in place of libcuda, libcudart, cuBLAS, cuDNN, NVML and
// NCCL. Device memory is only address space, and kernels do nothing.
#pragma once

#include <cuda.h>
#include <cuda_runtime_api.h>

#include <cstddef>
#include <cstdint>
#include <mutex>
#include <string>

namespace null_gpu {

using Address = std::uintptr_t;

// ---- log.cpp

// Holds the one lock on all of the driver's state.
std::unique_lock<std::recursive_mutex> lock();

// Appends a line to the file that NULL_GPU_LOG names. `log.py` reads it.
void log(const char* format, ...) __attribute__((format(printf, 1, 2)));

// Logs a broken rule. That fails the run, even if the caller catches the error.
void fault(const char* rule, const std::string& detail);

// Returns a value that no other handle has. Nothing may dereference it.
std::uintptr_t next_handle();

template <typename Handle>
Handle new_handle() {
  return (Handle)next_handle();
}

// Returns the one `State` of the process. It is never destroyed, since torch calls in during exit.
template <typename State>
State& the() {
  static State* state = new State;
  return *state;
}

// ---- device.cpp

int current_device();
int compute_capability();  // such as 90
std::size_t total_bytes();

// Creates this process's context on the current device, unless it has one.
void use_context();

// ---- memory.cpp

bool is_on_device(Address address);
bool is_in_expandable_segment(Address address);

// Checks a pointer that `user` reads or writes on the device. A capture notes it for its replays.
bool check_pointer(const void* pointer, const char* user);

// ---- streams.cpp

bool is_capturing();  // on this thread

// Each returns an error, and logs a fault, if this thread's capture forbids the call.
cudaError_t forbid_in_capture(const char* rule, const char* call);
cudaError_t enqueue(cudaStream_t stream, const char* work);

void note_in_capture(Address address);

// Logs `line` when the work runs: now, or at each replay of the graph that is being captured.
void log_when_run(const std::string& line);

}  // namespace null_gpu
