// The command line that the training examples share.
#pragma once

#include <functional>
#include <string>

#include "common/ranks.hpp"
#include "common/settings.hpp"

namespace examples {

// Reads the flags over the example's defaults, and trains. Any failure ends in one line.
int run_command(int argc, char** argv, const std::string& name, const std::string& summary,
                settings chosen, const std::function<void(const settings&, const ranks&)>& train);

}  // namespace examples
