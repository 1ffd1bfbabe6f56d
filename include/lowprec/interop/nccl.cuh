// NCCL as a transport for lp::distribute.
#pragma once

#include <nccl.h>

#include <cstddef>
#include <functional>
#include <string_view>
#include <utility>

#include "lowprec/cuda/backend.cuh"

namespace lowprec {

// Like the lp::gpu that it holds, it has one name to the linker with cuBLASLt and one without.
#if defined(LOWPREC_CUBLASLT)
inline namespace with_cublaslt {
#else
inline namespace without_cublaslt {
#endif

/// The ranks of a blocking communicator, which stays the caller's, with a thread or a process for
/// each. Work goes on the optimizer's stream.
///
/// A thread in cudaMalloc or cudaFree may wait for another's collective, which waits for it. So
/// threads pass a `barrier` among themselves, which is called before and after each collective.
class nccl {
 public:
  nccl(ncclComm_t communicator, const gpu& exec, std::function<void()> barrier = {})
      : communicator_(communicator), exec_(exec), barrier_(std::move(barrier)) {
    check("ncclCommUserRank", ncclCommUserRank(communicator, &rank_));
    check("ncclCommCount", ncclCommCount(communicator, &size_));
  }

  int rank() const { return rank_; }
  int size() const { return size_; }
  const gpu& executor() const { return exec_; }

  bool is_capturing() const { return detail::backend<gpu>::is_capturing(exec_); }

  void all_to_all(const void* sent, void* received, std::size_t bytes) const {
    const collective scope(*this);
    check("ncclGroupStart", ncclGroupStart());
    ncclResult_t status = ncclSuccess;
    for (int peer = 0; peer < size_ && status == ncclSuccess; ++peer) {
      const std::size_t offset = static_cast<std::size_t>(peer) * bytes;
      status = ncclSend(static_cast<const char*>(sent) + offset, bytes, ncclChar, peer,
                        communicator_, exec_.stream());
      if (status != ncclSuccess) break;
      status = ncclRecv(static_cast<char*>(received) + offset, bytes, ncclChar, peer, communicator_,
                        exec_.stream());
    }
    // Also after a failure, or the caller's next call would join the group.
    const ncclResult_t ended = ncclGroupEnd();
    check("ncclSend or ncclRecv", status);
    check("ncclGroupEnd", ended);
  }

  void all_gather(void* all, std::size_t bytes) const {
    const collective scope(*this);
    const void* own = static_cast<char*>(all) + static_cast<std::size_t>(rank_) * bytes;
    check("ncclAllGather", ncclAllGather(own, all, bytes, ncclChar, communicator_, exec_.stream()));
  }

  void broadcast(void* data, std::size_t bytes) const {
    const collective scope(*this);
    check("ncclBroadcast",
          ncclBroadcast(data, data, bytes, ncclChar, 0, communicator_, exec_.stream()));
  }

 private:
  class collective : detail::cuda::working_on {
   public:
    explicit collective(const nccl& ranks)
        : working_on(detail::backend<gpu>::context_of(ranks.exec_)), barrier_(ranks.barrier_) {
      if (barrier_) barrier_();
    }
    ~collective() {
      if (barrier_) barrier_();
    }

   private:
    const std::function<void()>& barrier_;
  };

  static void check(std::string_view call, ncclResult_t status) {
    if (status != ncclSuccess) detail::fail(call, ncclGetErrorString(status));
  }

  ncclComm_t communicator_;
  gpu exec_;
  std::function<void()> barrier_;
  int rank_ = 0;
  int size_ = 1;
};

}  // inline namespace
}  // namespace lowprec
