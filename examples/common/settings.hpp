// What a training example is asked to do.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

namespace examples {

struct settings {
  std::string data{};
  std::vector<std::string> precisions = {"fp32",      "mixed_fp16", "mixed_bf16", "pure_bf16",
                                         "fast_bf16", "mixed_int8", "mixed_fp8"};
  std::int64_t epochs = 3;
  std::int64_t steps = 0;  // 0: as many as the epochs take
  std::int64_t batch_size = 64;
  float lr = 1e-3F;
  float loss_weight = 1;
  bool scales_loss = true;
  std::uint64_t seed = 0;
  bool has_seed = false;  // from the command line
  std::string device = "cpu";
  int threads = 0;
  int ranks = 1;
  std::string fp8_recipe = "delayed";
  bool fp8_infer = false;
  std::string json{};
  std::string report{};
  std::string save{};
  std::string load{};
  // An example that gives this a default has these three flags.
  std::string optimizer{};
  std::int64_t memory_budget_mb = 256;
  std::size_t sample = 300;
};

}  // namespace examples
