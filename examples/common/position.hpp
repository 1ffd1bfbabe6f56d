// How far a run has come, and going on from a checkpoint.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "common/settings.hpp"
#include "lowprec/lowprec.hpp"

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

// Any objects, as one of a known type, so that checkpoints are compiled once for all policies.
struct contents {
  std::function<void(lowprec::state_list&)> list_state;
};

void save(const std::string& path, const contents& objects);
void load(const std::string& path, contents objects);
std::optional<std::vector<std::int64_t>> stored_shape(const std::string& path,
                                                      const std::string& name);

// Goes on from --load. A file of weights alone starts a run afresh.
void resume(const settings& chosen, position& at, contents objects);

}  // namespace examples
