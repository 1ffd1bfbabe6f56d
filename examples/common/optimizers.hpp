// One optimizer for a language model, or two: Muon for the matrices within its blocks.
#pragma once

#include <cstddef>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "lowprec/lowprec.hpp"

namespace examples {

namespace lp = lowprec;

template <class P, class Rule, class Exec>
class optimizers {
  lp::scaler<typename P::scaler, Exec> scaler_;

 public:
  using splitter = std::function<std::vector<lp::extent>(const std::string&)>;

  lp::optimizer<P, Rule, Exec> primary;

  optimizers(const Rule& rule, const lp::scaler_settings& scaling, lp::counter seed,
             const Exec& exec)
      : scaler_(scaling, exec), primary(rule, scaler_) {
    primary.seed() = seed;
  }

  // For the matrices whose names start so. Its steps are as large as AdamW's, so the same rate and
  // decay serve. `splits_of` gives the rows of the projections that a named matrix joins.
  void use_muon(std::string prefix, splitter splits_of) {
    const lp::muon rule{.lr = primary.rule().lr,
                        .weight_decay = primary.rule().weight_decay,
                        .adjust_lr_fn = lp::muon_lr::match_rms_adamw};
    muon_.emplace(rule, scaler_).seed() = primary.seed();
    prefix_ = std::move(prefix);
    splits_of_ = std::move(splits_of);
  }

  // These three are what `add_to` calls.
  template <class Weight, class Gradient, std::size_t Rank>
  void add(std::string_view name, const lp::array_view<Weight, Rank>& weights,
           const lp::array_view<Gradient, Rank>& gradients, lp::group_id group = {}) {
    if (Rank == 2 && muon_ && name.starts_with(prefix_))
      return muon_->add(name, weights, gradients, {}, splits_of_(std::string(name)));
    primary.add(name, weights, gradients, group);
  }
  bool contains(std::string_view name) const { return primary.contains(name); }
  void add_rank_state(const auto& state) { primary.add_rank_state(state); }

  void for_each(const auto& f) {
    f(primary);
    if (muon_) f(*muon_);
  }

  auto step(const lp::step_options& options) {
    auto result = muon_ ? lp::step(options, primary, *muon_) : primary.step(options);
    scaler_.update();
    return result;
  }

  // Each needs diagnostics of its own.
  std::vector<lp::diagnostics> watch(const std::string& name) {
    std::vector<lp::diagnostics> watchers;
    for_each([&](auto& each) {
      const std::string title = watchers.empty() ? name : name + ", Muon's matrices";
      watchers.emplace_back(lp::diagnostics_settings{.name = title}).watch(each);
    });
    return watchers;
  }

  // What belongs to no tensor starts with '@', and would have the same name in both. Only the
  // scaler is the same thing.
  void list_state(lp::state_list& state) {
    const auto apart = [](const std::string& name) {
      return name.starts_with('@') && !name.starts_with("@scaler") ? "muon" + name : name;
    };
    state.add(primary);
    if (muon_) state.add(lp::renamed(apart, *muon_));
  }

 private:
  std::optional<lp::optimizer<P, lp::muon, Exec>> muon_;
  std::string prefix_;
  splitter splits_of_;
};

}  // namespace examples
