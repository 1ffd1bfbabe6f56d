// How far a run has come, and going on from a checkpoint.
#pragma once

#include <cstdint>
#include <iostream>
#include <string>

#include "lowprec/checkpoint.hpp"

namespace examples {

struct position {
  std::uint32_t epoch = 0;
  std::uint32_t sample = 0;  // within the epoch
  std::uint32_t batch = 0;
  std::uint32_t steps = 0;
  double mean_loss = 0;  // over the latest epoch that has begun

  float end_step(std::int64_t samples, float loss) {
    sample += static_cast<std::uint32_t>(samples);
    ++steps;
    mean_loss = ++batch == 1 ? double{loss} : mean_loss + (double{loss} - mean_loss) / batch;
    return loss;
  }

  void end_epoch() { *this = {epoch + 1, 0, 0, steps, mean_loss}; }

  void list_state(lowprec::state_list& state) {
    using lowprec::named;
    state.add(named("run.epoch", epoch), named("run.sample", sample), named("run.batch", batch),
              named("run.steps", steps), named("run.mean_loss", mean_loss));
  }
};

// A file of weights alone starts a run afresh.
template <class... Objects>
void resume(const std::string& path, position& at, Objects&... objects) {
  const auto report = lowprec::list_tensors(path).contains("run.epoch")
                          ? lowprec::load(path, at, objects...)
                          : lowprec::load(path, objects...);
  if (report.is_exact()) return;
  std::cerr << path << ": " << report.converted.size() << " tensors were converted, and "
            << report.reset.size() << " reset\n";
}

}  // namespace examples
