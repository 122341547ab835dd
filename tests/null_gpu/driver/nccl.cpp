// NCCL. No call waits for another rank. Each is logged, and `rules.py` matches the ranks' logs.

#include <nccl.h>
#include <unistd.h>

#include <cstdlib>
#include <cstring>

#include "driver.h"

using namespace null_gpu;

struct ncclComm {
  std::string name;  // the same on each of its ranks
  int size, rank;
  bool registers_graph_buffers;
};

namespace {

ncclResult_t communicate(ncclComm_t comm, cudaStream_t stream, const std::string& line,
                         const void* buffer, std::size_t count, ncclDataType_t type) {
  if (count && !check_pointer(buffer, "NCCL")) return ncclInvalidArgument;
  // This is known to hang (pytorch#158029).
  bool is_registered = is_capturing() && comm->registers_graph_buffers;
  if (is_registered && is_in_expandable_segment(Address(buffer))) {
    fault("NCCL registers an expandable segment", "set NCCL_GRAPH_REGISTER=0");
  }
  log_when_run(line + " count=" + std::to_string(count) + " type=" + std::to_string(type));
  return enqueue(stream, "NCCL") ? ncclUnhandledCudaError : ncclSuccess;
}

ncclResult_t collective(const std::string& operation, const void* buffer, std::size_t count,
                        ncclDataType_t type, ncclComm_t comm, cudaStream_t stream) {
  std::string group = comm->name + " " + std::to_string(comm->size);
  return communicate(comm, stream, "collective " + group + " " + operation, buffer, count, type);
}

std::string route(ncclComm_t comm, int sender, int receiver) {
  return comm->name + ":" + std::to_string(sender) + ">" + std::to_string(receiver);
}

}  // namespace

extern "C" {

ncclResult_t ncclGetVersion(int* version) {
  *version = NCCL_VERSION_CODE;
  return ncclSuccess;
}

const char* ncclGetErrorString(ncclResult_t) { return "the null GPU refused a call"; }
const char* ncclGetLastError(ncclComm_t) { return ""; }

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  *id = {};
  std::string name = std::to_string(getpid()) + "." + std::to_string(new_handle<Address>());
  name.copy(id->internal, sizeof id->internal - 1);
  return ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* comm, int size, ncclUniqueId id, int rank,
                                    ncclConfig_t*) {
  const char* setting = std::getenv("NCCL_GRAPH_REGISTER");
  *comm = new ncclComm{id.internal, size, rank, !setting || std::strcmp(setting, "0")};
  bool is_forbidden = forbid_in_capture("allocation in a capture", "a new NCCL communicator");
  return is_forbidden ? ncclUnhandledCudaError : ncclSuccess;
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t, ncclResult_t* error) { return *error = ncclSuccess; }

ncclResult_t ncclCommCount(const ncclComm_t comm, int* size) {
  *size = comm->size;
  return ncclSuccess;
}

ncclResult_t ncclCommUserRank(const ncclComm_t comm, int* rank) {
  *rank = comm->rank;
  return ncclSuccess;
}

ncclResult_t ncclAllReduce(const void* source, void*, std::size_t count, ncclDataType_t type,
                           ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
  return collective("all_reduce op=" + std::to_string(op), source, count, type, comm, stream);
}

ncclResult_t ncclReduceScatter(const void* source, void*, std::size_t count, ncclDataType_t type,
                               ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
  return collective("reduce_scatter op=" + std::to_string(op), source, count, type, comm, stream);
}

ncclResult_t ncclAllGather(const void* source, void*, std::size_t count, ncclDataType_t type,
                           ncclComm_t comm, cudaStream_t stream) {
  return collective("all_gather", source, count, type, comm, stream);
}

ncclResult_t ncclAlltoAll(const void* source, void*, std::size_t count, ncclDataType_t type,
                          ncclComm_t comm, cudaStream_t stream) {
  return collective("all_to_all", source, count, type, comm, stream);
}

ncclResult_t ncclBroadcast(const void*, void* target, std::size_t count, ncclDataType_t type,
                           int root, ncclComm_t comm, cudaStream_t stream) {
  return collective("broadcast root=" + std::to_string(root), target, count, type, comm, stream);
}

ncclResult_t ncclBcast(void* buffer, std::size_t count, ncclDataType_t type, int root,
                       ncclComm_t comm, cudaStream_t stream) {
  return ncclBroadcast(buffer, buffer, count, type, root, comm, stream);
}

ncclResult_t ncclSend(const void* source, std::size_t count, ncclDataType_t type, int receiver,
                      ncclComm_t comm, cudaStream_t stream) {
  std::string line = "send " + route(comm, comm->rank, receiver);
  return communicate(comm, stream, line, source, count, type);
}

ncclResult_t ncclRecv(void* target, std::size_t count, ncclDataType_t type, int sender,
                      ncclComm_t comm, cudaStream_t stream) {
  std::string line = "receive " + route(comm, sender, comm->rank);
  return communicate(comm, stream, line, target, count, type);
}

}  // extern "C"
