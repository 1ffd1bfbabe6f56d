// MPI as a transport for lp::distribute.
#pragma once

#include <mpi.h>

#include <climits>
#include <cstddef>
#include <string_view>

#include "lowprec/core/error.hpp"

namespace lowprec {

/// The ranks of a communicator, which stays the caller's. A GPU's data goes through the host.
class mpi {
 public:
  explicit mpi(MPI_Comm communicator = MPI_COMM_WORLD) : communicator_(communicator) {
    int has_started = 0;
    check("MPI_Initialized", MPI_Initialized(&has_started));
    if (has_started == 0) detail::fail("mpi", "call MPI_Init first");
    if (communicator == MPI_COMM_NULL) detail::fail("mpi", "the communicator is MPI_COMM_NULL");
    check("MPI_Comm_rank", MPI_Comm_rank(communicator, &rank_));
    check("MPI_Comm_size", MPI_Comm_size(communicator, &size_));
  }

  int rank() const { return rank_; }
  int size() const { return size_; }

  void all_to_all(const void* sent, void* received, std::size_t bytes) const {
    const auto count = count_of(bytes);
    check("MPI_Alltoall",
          MPI_Alltoall(sent, count, MPI_BYTE, received, count, MPI_BYTE, communicator_));
  }

  void all_gather(void* all, std::size_t bytes) const {
    check("MPI_Allgather", MPI_Allgather(MPI_IN_PLACE, 0, MPI_DATATYPE_NULL, all, count_of(bytes),
                                         MPI_BYTE, communicator_));
  }

  void broadcast(void* data, std::size_t bytes) const {
    check("MPI_Bcast", MPI_Bcast(data, count_of(bytes), MPI_BYTE, 0, communicator_));
  }

 private:
  static int count_of(std::size_t bytes) {
    if (bytes > INT_MAX)
      detail::fail("mpi", "cannot send ", bytes, " bytes at once; MPI counts in an int");
    return static_cast<int>(bytes);
  }

  static void check(std::string_view call, int status) {
    if (status == MPI_SUCCESS) return;
    char text[MPI_MAX_ERROR_STRING] = "";
    int length = 0;
    MPI_Error_string(status, text, &length);
    detail::fail(call, std::string_view(text, static_cast<std::size_t>(length)));
  }

  MPI_Comm communicator_;
  int rank_ = 0;
  int size_ = 1;
};

}  // namespace lowprec
