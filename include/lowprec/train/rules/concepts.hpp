// What a rule is, and how to call one, whichever optional members it has. docs/rules.md lists them.
#pragma once

#include <concepts>
#include <cstdint>
#include <limits>
#include <string>
#include <type_traits>
#include <vector>

#include "lowprec/number/pack.hpp"
#include "lowprec/train/rules/tensor_memory.hpp"

namespace lowprec::detail {

template <class Rule>
concept has_step_terms = requires(const Rule& rule) {
  rule.at_step(std::int64_t{});
};

// A step's terms are what `at_step` computes once for all weights, such as Adam's bias correction.
struct no_terms {};

template <class Rule>
LOWPREC_HOST_DEVICE auto terms_at(const Rule& rule, [[maybe_unused]] std::int64_t step) {
  if constexpr (has_step_terms<Rule>) {
    return rule.at_step(step);
  } else {
    return no_terms{};
  }
}

template <class Rule>
using terms_of = decltype(terms_at(std::declval<Rule>(), 0));

// An array cannot be empty, so a rule without moments is given one that is never stored.
template <class Rule>
inline constexpr int moment_slots = Rule::moments > 0 ? Rule::moments : 1;

template <class Rule, class Lane>
LOWPREC_LANEWISE Lane apply_rule(const Rule& rule, const Lane& weight, const Lane& gradient,
                                 Lane (&moments)[moment_slots<Rule>],
                                 [[maybe_unused]] const terms_of<Rule>& terms) {
  if constexpr (has_step_terms<Rule>) {
    return rule.apply(weight, gradient, moments, terms);
  } else {
    return rule.apply(weight, gradient, moments);
  }
}

template <class Rule>
bool uses_moments(const Rule& rule) {
  if constexpr (requires { rule.uses_moments(); }) {
    return rule.uses_moments();
  } else {
    return Rule::moments > 0;
  }
}

template <class Rule>
const char* name_of() {
  if constexpr (requires { Rule::name; }) {
    return Rule::name;
  } else {
    return "unnamed";
  }
}

template <class Rule>
void check_settings(const Rule& rule) {
  if constexpr (requires { rule.check(); }) rule.check();
}

// A rule that treats each weight alone is the same however a tensor is split.
template <class Rule>
void check_splits(const std::string& operation, const std::vector<index_t>& splits, index_t rows) {
  if (splits.empty()) return;
  index_t left = rows;
  for (const index_t each : splits) left = each < 1 || each > left ? -1 : left - each;
  if (left != 0)
    fail(operation, "the splits must be positive, and add up to the tensor's ", rows, " rows");
  int most = std::numeric_limits<int>::max();
  if constexpr (requires { Rule::stages; }) most = 1;
  if constexpr (requires { Rule::max_splits; }) most = Rule::max_splits;
  if (std::ssize(splits) > most)
    fail(operation, "the tensor has ", splits.size(), " splits, but ", name_of<Rule>(),
         " takes at most ", most);
}

template <class Rule>
concept has_rate = requires(Rule rule) {
  { rule.lr } -> std::same_as<float&>;
};

template <class Rule>
concept counts_moments = requires {
  std::integral_constant<int, Rule::moments>{};
};

template <class Rule, class Lane, class... Terms>
concept applies_with = requires(const Rule& rule, const Lane& x,
                                Lane (&moments)[moment_slots<Rule>], const Terms&... terms) {
  { rule.apply(x, x, moments, terms...) } -> std::convertible_to<Lane>;
};

template <class Rule, class Lane = pack_lanes<4>::f32>
concept applies_to_lanes = (has_step_terms<Rule> && applies_with<Rule, Lane, terms_of<Rule>>) ||
                           (!has_step_terms<Rule> && applies_with<Rule, Lane>);

template <class Rule>
concept sees_whole_tensors = requires(tensor_memory& memory) {
  std::integral_constant<int, Rule::stages>{};
  { Rule::lay_out(memory) } -> std::same_as<typename Rule::state>;
  requires std::is_trivially_copyable_v<typename Rule::state>;
};

template <class Rule>
constexpr bool check_rule() {
  static_assert(std::is_trivially_copyable_v<Rule>, "lowprec: a rule must be trivially copyable");
  static_assert(has_rate<Rule>, "lowprec: a rule needs a member `float lr`");
  if constexpr (requires { Rule::stages; }) {
    static_assert(sees_whole_tensors<Rule>,
                  "lowprec: a rule with `stages` needs a trivially copyable type `state`, and a "
                  "member `static state lay_out(lp::tensor_memory&)`");
  } else {
    static_assert(counts_moments<Rule>,
                  "lowprec: a rule needs a member `static constexpr int moments`");
    static_assert(applies_to_lanes<Rule>,
                  "lowprec: a rule needs a member `template <class Lane> Lane apply(const Lane& "
                  "weight, const Lane& gradient, Lane (&moment)[moments]) const`");
  }
  return true;
}

}  // namespace lowprec::detail

namespace lowprec {

/// A rule that sees a whole tensor, as Adafactor does.
template <class Rule>
concept tensor_rule = std::is_trivially_copyable_v<Rule> && detail::has_rate<Rule> &&
    detail::sees_whole_tensors<Rule>;

/// What an optimizer takes: that, or a rule that treats each weight alone.
template <class Rule>
concept update_rule = tensor_rule<Rule> ||
    (std::is_trivially_copyable_v<Rule>&& detail::has_rate<Rule>&& detail::counts_moments<Rule>&&
         detail::applies_to_lanes<Rule>);

}  // namespace lowprec
