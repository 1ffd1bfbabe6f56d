// Groups: tensors with settings of their own.
#pragma once

#include <cstddef>
#include <optional>
#include <string_view>

#include "lowprec/ops/machinery/checks.hpp"
#include "lowprec/train/rules/concepts.hpp"

namespace lowprec {

/// Where a group departs from its optimizer's rule.
struct group_settings {
  std::optional<float> lr = {};            ///< In place of the rule's, and of `read_lr_from`.
  float lr_factor = 1;                     ///< Multiplies the rate, so one schedule serves all.
  std::optional<float> weight_decay = {};  ///< In place of the rule's.
  bool frozen = false;
};

/// What `optimizer::add_group` returns. `group_id{}` is the group that tensors join by default.
enum class group_id : std::size_t {};

namespace detail {

template <class Rule>
concept has_weight_decay = requires(Rule rule) {
  rule.weight_decay = 0.0F;
};

template <class Rule>
void check_group(const group_settings& group) {
  constexpr std::string_view name = "optimizer group";
  check_not_negative(name, "lr", group.lr.value_or(0));
  check_not_negative(name, "lr_factor", group.lr_factor);
  check_not_negative(name, "weight_decay", group.weight_decay.value_or(0));
  if (!has_weight_decay<Rule> && group.weight_decay) {
    fail(name, "the rule has no member weight_decay to replace");
  }
}

// A rule as it holds for one group.
template <class Rule>
struct group_rule {
  Rule rule;
  const float* lr;  // overrides the rule's unless it is null
  float lr_factor = 1;
  bool is_overridden = false;

  static group_rule of(Rule rule, const float* lr, const group_settings& group) {
    if (group.lr) rule.lr = *group.lr;
    if constexpr (has_weight_decay<Rule>) {
      if (group.weight_decay) rule.weight_decay = *group.weight_decay;
    }
    return {rule, group.lr ? nullptr : lr, group.lr_factor,
            group.lr || group.weight_decay || group.lr_factor != 1};
  }

  LOWPREC_HOST_DEVICE Rule current() const {
    Rule now = rule;
    now.lr = (lr != nullptr ? *lr : rule.lr) * lr_factor;
    return now;
  }
};

}  // namespace detail
}  // namespace lowprec
