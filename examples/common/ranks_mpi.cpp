#include <stdexcept>
#include <string>

#include "common/ranks.hpp"
#include "lowprec/interop/mpi.hpp"

namespace examples {

ranks::ranks(int count) : size_(count) {
  if (count == 1) return;
  int threading = 0;
  MPI_Init_thread(nullptr, nullptr, MPI_THREAD_FUNNELED, &threading);
  const lowprec::mpi world;
  rank_ = world.rank();
  if (world.size() == count) return;
  finish();
  throw std::runtime_error("--ranks: start it with scripts/demo, or with mpirun -n " +
                           std::to_string(count));
}

void ranks::finish() const {
  if (size_ > 1) MPI_Finalize();
}

void ranks::all_to_all(const void* sent, void* received, std::size_t bytes) {
  lowprec::mpi().all_to_all(sent, received, bytes);
}

void ranks::all_gather(void* all, std::size_t bytes) { lowprec::mpi().all_gather(all, bytes); }

void ranks::broadcast(void* data, std::size_t bytes) { lowprec::mpi().broadcast(data, bytes); }

}  // namespace examples
