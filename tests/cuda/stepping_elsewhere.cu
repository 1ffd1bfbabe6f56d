// A file that steps and destroys optimizers which another file has made. check_disassembly.py sees
// that it launches no kernel that it lacks.
#include <optional>

#include "lowprec/cuda.cuh"

using some_optimizer = lowprec::optimizer<lowprec::fp32, lowprec::sgd, lowprec::gpu>;

void take_last_step(some_optimizer& first, std::optional<some_optimizer>& second) {
  lowprec::step({}, first, *second);
  second.reset();
}
