// As much of NCCL as the project uses. A communicator is MPI's, and each process has a model.
#pragma once

#include <cuda_runtime.h>
#include <mpi.h>

#include <cstddef>
#include <utility>
#include <vector>

// NOLINTBEGIN(readability-identifier-naming): the names are NVIDIA's
enum ncclResult_t { ncclSuccess, ncclInvalidUsage = 5 };
enum ncclDataType_t { ncclChar };
using ncclComm_t = MPI_Comm;

namespace model {

// Between ncclGroupStart and ncclGroupEnd. Outside a group, a send would block its own receive.
struct nccl_group {
  bool is_open = false;
  cudaStream_t stream = nullptr;
  std::vector<std::function<void(MPI_Request*)>> starts;

  ncclResult_t add(cudaStream_t on, std::function<void(MPI_Request*)> start) {
    stream = on;
    starts.push_back(std::move(start));
    return is_open ? ncclSuccess : ncclInvalidUsage;
  }
};
inline nccl_group open_group;

inline int on_device(const void* pointer, std::size_t bytes) {
  cudaPointerAttributes found{};
  cudaPointerGetAttributes(&found, pointer);
  if (found.type == cudaMemoryTypeUnregistered) fault("NCCL was given the host's memory");
  return static_cast<int>(bytes);
}

}  // namespace model

inline const char* ncclGetErrorString(ncclResult_t /*status*/) { return "invalid usage"; }

inline ncclResult_t ncclCommUserRank(ncclComm_t ranks, int* rank) {
  return MPI_Comm_rank(ranks, rank), ncclSuccess;
}

inline ncclResult_t ncclCommCount(ncclComm_t ranks, int* count) {
  return MPI_Comm_size(ranks, count), ncclSuccess;
}

inline ncclResult_t ncclGroupStart() { return model::open_group.is_open = true, ncclSuccess; }

inline ncclResult_t ncclGroupEnd() {
  const model::nccl_group group = std::exchange(model::open_group, {});
  model::enqueue(group.stream, [group] {
    std::vector<MPI_Request> requests;
    for (const auto& start : group.starts) start(&requests.emplace_back());
    MPI_Waitall(static_cast<int>(requests.size()), requests.data(), MPI_STATUSES_IGNORE);
  });
  return ncclSuccess;
}

inline ncclResult_t ncclSend(const void* sent, std::size_t bytes, ncclDataType_t /*type*/, int peer,
                             ncclComm_t ranks, cudaStream_t stream) {
  return model::open_group.add(stream,
                               [=, count = model::on_device(sent, bytes)](MPI_Request* request) {
                                 MPI_Isend(sent, count, MPI_BYTE, peer, 0, ranks, request);
                               });
}

inline ncclResult_t ncclRecv(void* received, std::size_t bytes, ncclDataType_t /*type*/, int peer,
                             ncclComm_t ranks, cudaStream_t stream) {
  return model::open_group.add(
      stream, [=, count = model::on_device(received, bytes)](MPI_Request* request) {
        MPI_Irecv(received, count, MPI_BYTE, peer, 0, ranks, request);
      });
}

inline ncclResult_t ncclAllGather(const void* sent, void* received, std::size_t bytes,
                                  ncclDataType_t /*type*/, ncclComm_t ranks, cudaStream_t stream) {
  model::enqueue(stream, [=, count = model::on_device(received, bytes)] {
    const std::vector own(static_cast<const char*>(sent), static_cast<const char*>(sent) + bytes);
    MPI_Allgather(own.data(), count, MPI_BYTE, received, count, MPI_BYTE, ranks);
  });
  return ncclSuccess;
}

inline ncclResult_t ncclBroadcast(const void* sent, void* received, std::size_t bytes,
                                  ncclDataType_t /*type*/, int root, ncclComm_t ranks,
                                  cudaStream_t stream) {
  model::enqueue(stream, [=, count = model::on_device(received, bytes)] {
    MPI_Bcast(received, count, MPI_BYTE, root, ranks);
  });
  return sent == received ? ncclSuccess : ncclInvalidUsage;
}
// NOLINTEND(readability-identifier-naming)
