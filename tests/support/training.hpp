// An optimizer over one tensor, and policies beyond the presets.
#pragma once

#include <algorithm>
#include <vector>

#include "lowprec/lowprec.hpp"
#include "support/arrays.hpp"

TYPE_TO_STRING(lp::fp32);
TYPE_TO_STRING(lp::mixed_fp16);
TYPE_TO_STRING(lp::mixed_bf16);
TYPE_TO_STRING(lp::pure_bf16);
TYPE_TO_STRING(lp::mixed_fp8);
TYPE_TO_STRING(lp::fast_bf16);
TYPE_TO_STRING(lp::mixed_int8);

#define PRESETS lp::fp32, lp::mixed_fp16, lp::mixed_bf16, lp::pure_bf16
#define LEAN_POLICIES test::split_bf16, test::kahan_bf16, test::block8_bf16

namespace test {

struct autocast_bf16 : lp::fp32 {
  using activation = lp::bfloat16;
};

struct direct_bf16 : lp::mixed_bf16 {
  using update = lp::direct_update;
};

struct logmax_fp16 : lp::mixed_fp16 {
  using scaler = lp::logmax_scaler;
};

struct split_bf16 : lp::mixed_bf16 {
  using update = lp::split_master;
};

struct kahan_bf16 : lp::pure_bf16 {
  using update = lp::kahan;
};

struct block8_bf16 : lp::pure_bf16 {
  using state = lp::block8;
};

template <class P, class Rule>
using optimizer = lp::optimizer<P, Rule, executor>;

template <class P, class Rule>
struct one_tensor {
  vector<typename P::weight> w;
  vector<typename P::gradient> g;
  optimizer<P, Rule> opt;

  one_tensor(index_t size, float weight, const Rule& rule, const lp::scaler_settings& scaling = {})
      : w(filled<typename P::weight>(size, weight)),
        g(filled<typename P::gradient>(size, 0)),
        opt(rule, scaling, exec()) {
    opt.add("w", lp::view(w), lp::view(g));
  }

  // A step with this value stored in every gradient.
  auto step(float gradient, const lp::step_options& options = {}) {
    std::ranges::fill(g, typename P::gradient(gradient));
    return opt.step(options);
  }

  double mean_weight() const {
    double sum = 0;
    for (const float each : w) sum += double{each};
    return sum / static_cast<double>(w.size());
  }
};

}  // namespace test

TYPE_TO_STRING(test::autocast_bf16);
TYPE_TO_STRING(test::split_bf16);
TYPE_TO_STRING(test::kahan_bf16);
TYPE_TO_STRING(test::block8_bf16);
