// The CPU as the installed `lowprec finetune` uses it, with no need for OpenMP.
#pragma once

#include "common/ranks.hpp"
#include "common/settings.hpp"
#include "own_threads.hpp"

namespace lowprec::python {

struct threads_device {
  static constexpr const char* name = "cpu";

  static own_threads executor(const examples::settings& chosen, const examples::ranks& /*team*/) {
    shared_pool::is_passive = false;  // Nothing else in this process needs the cores.
    return {.threads = chosen.threads};
  }
};

}  // namespace lowprec::python
