// What interop/record_pytorch.py has recorded, and the values that it made it from.
#pragma once

#include <cstddef>
#include <fstream>
#include <nlohmann/json.hpp>

namespace test {

inline nlohmann::json pytorch_run(const char* name) {
  return nlohmann::json::parse(std::ifstream(TESTS_FOLDER "/interop/pytorch_runs.json"))[name];
}

inline float ripple(std::size_t step, std::size_t i) {
  return (static_cast<float>((i * 37 + step * 11) % 29) - 9) / 16;
}

}  // namespace test
