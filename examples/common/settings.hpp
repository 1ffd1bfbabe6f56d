// What a training example is asked to do, and what it finds.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "lowprec/lowprec.hpp"

namespace examples {

inline const std::vector<std::string> preset_names = {"fp32", "mixed_fp16", "mixed_bf16",
                                                      "pure_bf16", "mixed_fp8"};

struct current_fp8 : lowprec::mixed_fp8 {
  using matmul = lowprec::fp8_current;
};

struct block_fp8 : lowprec::mixed_fp8 {
  using matmul = lowprec::mxfp8;
};

// f(P{}) for the preset of that name.
template <class F>
auto with_preset(const std::string& name, const std::string& fp8_recipe, const F& f) {
  if (name == "mixed_fp8" && fp8_recipe == "current") return f(current_fp8{});
  if (name == "mixed_fp8" && fp8_recipe == "mx") return f(block_fp8{});
  if (name == "mixed_fp8") return f(lowprec::mixed_fp8{});
  if (name == "mixed_fp16") return f(lowprec::mixed_fp16{});
  if (name == "mixed_bf16") return f(lowprec::mixed_bf16{});
  if (name == "pure_bf16") return f(lowprec::pure_bf16{});
  return f(lowprec::fp32{});
}

struct settings {
  std::string data;
  std::vector<std::string> precisions = preset_names;
  std::int64_t epochs = 3;
  std::int64_t steps = 0;  // 0: as many as the epochs take
  std::int64_t batch_size = 64;
  float lr = 1e-3F;
  float loss_weight = 1;
  std::uint64_t seed = 0;
  std::string device = "cpu";
  int threads = 0;
  int ranks = 1;
  std::string fp8_recipe = "delayed";
  bool fp8_infer = false;
  std::string json;
  std::string report;
  std::string save;
  std::string load;
};

struct run_result {
  std::string precision;
  double train_loss;     // the mean over the last epoch
  double test_accuracy;  // from 0 to 1
  double step_ms;
  double bytes_per_parameter;
  std::int64_t skipped_steps;
  std::string tested_in;
  std::string runs_on;
  lowprec::diagnostics diagnostics;  // empty without --report
};

}  // namespace examples
