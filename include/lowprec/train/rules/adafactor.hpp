// Adafactor, with the settings of PyTorch.
#pragma once

#include <cfloat>
#include <cmath>
#include <cstdint>

#include "lowprec/ops/machinery/checks.hpp"
#include "lowprec/train/rules/adafactor_stages.hpp"

namespace lowprec {

/// Keeps a matrix's second moments as one for each row and one for each column, in float whatever
/// the policy's `state`. It works over the last two axes.
struct adafactor {
  float lr = 1e-2F;  ///< The largest step, relative to the size of a tensor's weights.
  float beta2_decay = -0.8F;
  float eps1 = FLT_EPSILON;
  float eps2 = 1e-3F;
  float d = 1;
  float weight_decay = 0;

  static constexpr const char* name = "adafactor";

  void check() const {
    detail::check_not_negative(name, "lr", lr);
    detail::check_range(name, "beta2_decay", beta2_decay, beta2_decay <= 0, "at most 0");
    detail::check_not_negative(name, "eps1", eps1);
    detail::check_not_negative(name, "eps2", eps2);
    detail::check_range(name, "d", d, d >= 1, "at least 1");
    detail::check_not_negative(name, "weight_decay", weight_decay);
  }

  LOWPREC_HOST_DEVICE detail::adafactor_terms at_step(std::int64_t step) const {
    const auto n = static_cast<double>(step);
    return {static_cast<float>(std::pow(n, double{beta2_decay})),
            static_cast<float>(1 / std::sqrt(n))};
  }

  // What makes it a `tensor_rule`. A tensor is a stack of matrices, cut into tiles that fit a
  // cache.
  enum stage_name {
    sum_gradients,  // each tile sums its squared gradients along its rows and along its columns
    average,        // each matrix takes those sums into its moments
    sum_updates,    // each tile sums the squares of its weights and of their updates
    size_step       // the tensor turns these into the size of its step
  };
  static constexpr int stages = 4;
  using state = detail::factored_state;

  static state lay_out(tensor_memory& memory) { return state::in(memory); }

  static tensor_work work(int stage, const state& own) {
    const detail::factored_shape& shape = own.shape;
    const index_t size = shape.matrices * shape.rows * shape.columns;
    if (stage == average)
      return {shape.matrices * (1 + shape.strips()), size / detail::factored_shape::tile_rows};
    return stage == size_step ? tensor_work{1, shape.tiles()} : tensor_work{shape.tiles(), size};
  }

  template <class Team, class Tensor>
  LOWPREC_LANEWISE void reduce(int stage, const Team& team, const Tensor& tensor,
                               index_t item) const {
    if (stage == sum_gradients) return detail::sum_squared_gradients(team, tensor, item);
    if (stage == average) return detail::average_moments(team, tensor, item, eps1);
    if (stage == sum_updates) return detail::sum_squared_updates(team, tensor, item, eps1);
    const float size = lane::max(detail::root_mean_square(team, tensor, 0), eps2) *
                       lane::min(lr, tensor.terms.max_lr);
    const float excess = lane::max(detail::root_mean_square(team, tensor, 1) / d, 1);
    if (team.leads()) *tensor.state.step_size = size / excess;
  }

  template <class Team, class Tensor>
  LOWPREC_LANEWISE void update(const Team& team, const Tensor& tensor, index_t item) const {
    const float step_size = *tensor.state.step_size;
    const float decay = lr * weight_decay;
    detail::for_each_update(
        team, tensor, {tensor.state.shape, item}, eps1,
        [&](const typename Team::cursor& at, const typename Team::lanes& direction) LOWPREC_INLINE {
          tensor.step(at, lane::mul_add(tensor.weight(at), -decay, direction * -step_size));
        });
  }
};

}  // namespace lowprec
