#include <stdexcept>

#include "mnist/train.hpp"

std::vector<examples::run_result> examples::train_each_on_gpu(const digits& /*data*/,
                                                              const settings& /*chosen*/,
                                                              const ranks& /*team*/) {
  throw std::runtime_error(
      "--device gpu needs a build with nvcc, which scripts/demo makes if it can");
}
