// All that data parallelism needs of an optimizer's types, so that the rest is compiled once.
#pragma once

#include <concepts>
#include <cstdint>
#include <functional>
#include <string_view>

#include "lowprec/train/optimizer/typed_core.hpp"
#include "lowprec/train/precision.hpp"
#include "lowprec/train/ranks/gradient_exchange.hpp"

namespace lowprec::detail {

template <class T>
constexpr std::string_view policy_name() {
  if (std::same_as<T, float>) return "float";
  if (std::same_as<T, half>) return "half";
  if (std::same_as<T, bfloat16>) return "bfloat16";
  if (std::same_as<T, block8>) return "block8";
  if (std::same_as<T, master_copy>) return "master_copy";
  if (std::same_as<T, split_master>) return "split_master";
  if (std::same_as<T, kahan>) return "kahan";
  if (std::same_as<T, stochastic_update>) return "stochastic_update";
  if (std::same_as<T, direct_update>) return "direct_update";
  if (std::same_as<T, no_scaler>) return "no_scaler";
  if (std::same_as<T, static_scaler>) return "static_scaler";
  if (std::same_as<T, dynamic_scaler>) return "dynamic_scaler";
  return std::same_as<T, logmax_scaler> ? "logmax_scaler" : "a user-defined policy";
}

using setting_visitor = std::function<void(const char* name, double value)>;

// A rule's bytes may hold padding and pointers, so ranks compare only the settings that built-in
// rules have. If another one differs, the weights diverge and the next step throws.
template <class Rule>
void visit_settings(const Rule& rule, const setting_visitor& visit) {
#define LOWPREC_DETAIL_SETTING(name)                          \
  if constexpr (requires { static_cast<double>(rule.name); }) \
  visit(#name, static_cast<double>(rule.name))
  LOWPREC_DETAIL_SETTING(lr);
  LOWPREC_DETAIL_SETTING(weight_decay);
  LOWPREC_DETAIL_SETTING(momentum);
  LOWPREC_DETAIL_SETTING(nesterov);
  LOWPREC_DETAIL_SETTING(beta1);
  LOWPREC_DETAIL_SETTING(beta2);
  LOWPREC_DETAIL_SETTING(beta2_decay);
  LOWPREC_DETAIL_SETTING(eps);
  LOWPREC_DETAIL_SETTING(eps1);
  LOWPREC_DETAIL_SETTING(eps2);
  LOWPREC_DETAIL_SETTING(d);
  LOWPREC_DETAIL_SETTING(ns_steps);
  LOWPREC_DETAIL_SETTING(ns_coefficients[0]);
  LOWPREC_DETAIL_SETTING(ns_coefficients[1]);
  LOWPREC_DETAIL_SETTING(ns_coefficients[2]);
  LOWPREC_DETAIL_SETTING(adjust_lr_fn);
#undef LOWPREC_DETAIL_SETTING
}

template <class Weight>
struct weights_fingerprint_kernel {
  const weight_slot* weights;
  const gradient_slot* sizes;
  const work_item* chunks;
  std::int64_t* total;

  template <class Team>
  LOWPREC_LANEWISE void operator()(const Team& team, index_t item) const {
    const work_item chunk = chunks[item];
    const auto* const values = static_cast<const Weight*>(weights[chunk.tensor].weights);
    fingerprint<Team> own;
    team.each(chunk.begin(), chunk.end(sizes[chunk.tensor].size),
              [&](const typename Team::cursor& at)
                  LOWPREC_INLINE { own.add(at, at.load(values)); });
    const std::uint64_t placed =
        mix(weights[chunk.tensor].stream + static_cast<std::uint64_t>(chunk.number)) +
        own.total(team);
    if (team.leads()) team.add_to(total, static_cast<std::int64_t>(mix(placed) >> 32U));
  }
};

template <class Weight, class Exec>
// NOLINTNEXTLINE(readability-non-const-parameter): the kernel writes through it
void fingerprint_weights(const optimizer_core<Exec>& owner, work_span work, std::int64_t* total) {
  launch(owner.exec, work.count, work.mean_size,
         weights_fingerprint_kernel<Weight>{owner.weight_slots.data(), owner.gradient_slots.data(),
                                            work.items, total});
}

template <class Exec>
struct replica_types {
  std::string_view names[6];        // of the rule, and of the policy's members
  const scaler_settings* adapting;  // null for a fixed scale
  const float* loss_scale;
  void (*visit_rule)(const optimizer_core<Exec>&, const setting_visitor&);
  void (*list_state)(optimizer_core<Exec>&, state_table&);
  // For tensors of the policy's types, and for those of floats.
  exchange_kernels<Exec> exchange[2];
  void (*fingerprint[2])(const optimizer_core<Exec>&, work_span, std::int64_t*);

  template <class P, class Rule>
  static replica_types of(const typed_core<P, Rule, Exec>& owner) {
    using typed = typed_core<P, Rule, Exec>;
    return {
        {name_of<Rule>(), policy_name<typename P::weight>(), policy_name<typename P::gradient>(),
         policy_name<typename P::state>(), policy_name<typename P::update>(),
         policy_name<typename P::scaler>()},
        std::derived_from<typename P::scaler, fixed_scale> ? nullptr : &owner.scaler->settings(),
        owner.scaler->scale(),
        [](const optimizer_core<Exec>& core, const setting_visitor& visit) {
          visit_settings(static_cast<const typed&>(core).rule, visit);
        },
        [](optimizer_core<Exec>& core, state_table& table) {
          static_cast<typed&>(core).list_state(table);
        },
        {exchange_kernels<Exec>::template of<typename P::gradient>(),
         exchange_kernels<Exec>::template of<float>()},
        {fingerprint_weights<typename P::weight, Exec>, fingerprint_weights<float, Exec>}};
  }
};

}  // namespace lowprec::detail
