// Streams, events and graphs. All work ends at once, so only the rules of capture are left.

#include <map>
#include <set>
#include <utility>
#include <vector>

#include "driver.h"

using namespace null_gpu;

namespace {

struct Graph {
  std::size_t nodes = 0;
  std::set<Address> addresses;
  std::vector<std::string> lines;  // to log at each replay
};

struct Captures {
  std::map<cudaStream_t, Graph*> streams;  // a capture's own, and those that have waited for it
  std::map<cudaEvent_t, Graph*> events;    // those last recorded in a capture
};

thread_local Graph* capture = nullptr;
// torch's allocator relaxes the mode while it grows a graph's own pool.
thread_local cudaStreamCaptureMode mode = cudaStreamCaptureModeGlobal;

Graph* graph_of(cudaStream_t stream) {
  auto held = lock();
  auto found = the<Captures>().streams.find(stream);
  return found == the<Captures>().streams.end() ? nullptr : found->second;
}

}  // namespace

bool null_gpu::is_capturing() { return capture; }

cudaError_t null_gpu::forbid_in_capture(const char* rule, const char* call) {
  if (!capture || mode == cudaStreamCaptureModeRelaxed) return cudaSuccess;
  fault(rule, call);
  return cudaErrorStreamCaptureUnsupported;
}

cudaError_t null_gpu::enqueue(cudaStream_t stream, const char* work) {
  auto held = lock();
  use_context();
  if (Graph* graph = graph_of(stream)) {
    graph->nodes++;
  } else if (capture) {  // it would run now, and in no replay
    fault("work outside the capture", work);
    return cudaErrorStreamCaptureImplicit;
  }
  return cudaSuccess;
}

void null_gpu::note_in_capture(Address address) {
  if (capture) capture->addresses.insert(address);
}

void null_gpu::log_when_run(const std::string& line) {
  if (capture) {
    capture->lines.push_back(line);
  } else {
    log("%s", line.c_str());
  }
}

extern "C" {

// ---- Streams

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned) {
  *stream = new_handle<cudaStream_t>();
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned flags, int) {
  return cudaStreamCreateWithFlags(stream, flags);
}

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0;
  *greatest = -5;
  return cudaSuccess;
}

cudaError_t cudaStreamGetPriority(cudaStream_t, int* priority) {
  *priority = 0;
  return cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t) {
  return forbid_in_capture("wait in a capture", "cudaStreamSynchronize");
}

cudaError_t cudaDeviceSynchronize() {
  return forbid_in_capture("wait in a capture", "cudaDeviceSynchronize");
}

// ---- Events

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) {
  *event = new_handle<cudaEvent_t>();
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  auto held = lock();
  if (Graph* graph = graph_of(stream)) {
    the<Captures>().events[event] = graph;
  } else {
    the<Captures>().events.erase(event);
  }
  return cudaSuccess;
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned) {
  return cudaEventRecord(event, stream);
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
  auto held = lock();
  if (the<Captures>().events.count(event)) {
    fault("wait in a capture", "for an event that was captured");
    return cudaErrorCapturedEvent;
  }
  return forbid_in_capture("wait in a capture", "for an event");
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) { return cudaEventQuery(event); }

// A stream that waits for a captured event joins the capture. NCCL's streams do.
cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned) {
  auto held = lock();
  auto recorded = the<Captures>().events.find(event);
  if (recorded != the<Captures>().events.end() && recorded->second == capture) {
    the<Captures>().streams[stream] = capture;
  }
  return cudaSuccess;
}

// ---- Capture

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* other) {
  std::swap(mode, *other);
  return cudaSuccess;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode) {
  auto held = lock();
  the<Captures>().streams[stream] = capture = new Graph;
  return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t, cudaGraph_t* graph) {
  auto held = lock();
  if (!capture) return cudaErrorStreamCaptureWrongThread;
  log("capture %zu", capture->nodes);
  std::erase_if(the<Captures>().streams, [](const auto& each) { return each.second == capture; });
  *graph = reinterpret_cast<cudaGraph_t>(std::exchange(capture, nullptr));
  return cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  *status = graph_of(stream) ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
  return cudaSuccess;
}

CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus* status) {
  *status = graph_of(stream) ? CU_STREAM_CAPTURE_STATUS_ACTIVE : CU_STREAM_CAPTURE_STATUS_NONE;
  return CUDA_SUCCESS;
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status,
                                     unsigned long long* id, cudaGraph_t* graph,
                                     const cudaGraphNode_t**, const cudaGraphEdgeData**,
                                     std::size_t* dependencies) {
  if (id) *id = Address(graph_of(stream));
  if (graph) *graph = reinterpret_cast<cudaGraph_t>(graph_of(stream));
  if (dependencies) *dependencies = 0;
  return cudaStreamIsCapturing(stream, status);
}

// ---- Graphs

cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t*, std::size_t* count) {
  *count = reinterpret_cast<Graph*>(graph)->nodes;
  return cudaSuccess;
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* executable, cudaGraph_t graph,
                                          unsigned long long) {
  *executable = reinterpret_cast<cudaGraphExec_t>(graph);
  return cudaSuccess;
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t stream) {
  const Graph& graph = *reinterpret_cast<Graph*>(executable);
  for (Address address : graph.addresses) {
    if (!is_on_device(address)) {
      fault("stale address", "a graph was replayed after its memory was unmapped");
      return cudaErrorIllegalAddress;
    }
  }
  log("replay %zu", graph.nodes);
  for (const std::string& line : graph.lines) log_when_run(line);
  return enqueue(stream, "a replay");
}

}  // extern "C"
