// The guards of the three products of one set of weights, and their place in a checkpoint.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <utility>

#include "lowprec/core/state.hpp"
#include "lowprec/nn/machinery/guard.hpp"
#include "lowprec/train/optimizer/rank_state.hpp"

namespace lowprec::detail {

// A GPU multiplies as stored where a CPU may take integers.
template <class Matmul, class Exec>
inline constexpr bool takes_integers =
    product_arithmetic<Matmul> && !std::same_as<Matmul, as_stored> && backend<Exec>::is_host_memory;

class layer_guards {
 public:
  // Whether this call must multiply as stored.
  template <class Matmul, class Product>
  bool reject(const auto& exec, const Product& product, const auto& result, product_part part,
              bool is_training) {
    constexpr auto which = static_cast<std::size_t>(Product::which);
    states& all = states_for(is_training);
    if (follows_forward(Product::which, all)) return true;
    guard& own = guards_[which];
    const bool rejects = own.rejects<Matmul>(all[which], exec, product, result, part);
    // Other data gives other gradients too.
    if (Product::which == nn::product::forward && part.is_first && own.saw_growth())
      all[1].calls_to_wait = all[2].calls_to_wait = 0;
    return rejects;
  }

  // In training.
  bool keeps_out(nn::product which) const {
    return training_[static_cast<std::size_t>(which)].checks_to_pass > 0 ||
           follows_forward(which, training_);
  }

  // A file has no entry for weights that were never checked.
  LOWPREC_DETAIL_ON_DEMAND
  LOWPREC_DETAIL_SETUP void list_state(state_table& table, const std::string& layer) {
    const bool is_stored = table.is_loading ? table.is_in_file(layer + "@guard")
                                            : std::ranges::any_of(training_, &guard_state::checks);
    if (is_stored)
      table.add(state_entry::of(layer + "@guard", host_memory{}, words(), {3, words_in_state}));
    table.after_loading.emplace_back([this, is_stored] {
      if (!is_stored) training_ = {};
      has_trained_ = true;
    });
  }

  // `owner` keeps these guards alive.
  rank_state for_ranks(const std::string& layer, const std::shared_ptr<const void>& owner) {
    return {layer + "@guard", words(), 3 * words_in_state, owner};
  }

 private:
  using states = std::array<guard_state, 3>;
  static constexpr index_t words_in_state = sizeof(guard_state) / sizeof(std::uint32_t);

  std::uint32_t* words() { return reinterpret_cast<std::uint32_t*>(training_.data()); }

  // The weights' gradient has the forward's input too. Its errors may look small beside its own
  // outliers, and still cost accuracy.
  static bool follows_forward(nn::product which, const states& all) {
    return which == nn::product::weight_gradient && all[0].checks_to_pass > 0;
  }

  // Evaluation goes on from a copy of the training's state, and so leaves no trace in a run.
  states& states_for(bool is_training) {
    if (is_training) return has_trained_ = true, training_;
    if (std::exchange(has_trained_, false)) evaluation_ = training_;
    return evaluation_;
  }

  std::array<guard, 3> guards_;
  states training_{};
  states evaluation_{};
  bool has_trained_ = true;  // since `evaluation_` was copied
};

}  // namespace lowprec::detail
