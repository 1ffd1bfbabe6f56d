// Which of a layer's three products take the policy's arithmetic, and what that costs each of them.
#pragma once

#include <array>
#include <cmath>
#include <concepts>
#include <cstdint>
#include <initializer_list>
#include <memory>
#include <string>

#include "lowprec/core/buffer.hpp"
#include "lowprec/core/pass_memory.hpp"
#include "lowprec/core/state.hpp"
#include "lowprec/nn/guard.hpp"
#include "lowprec/train/optimizer/rank_state.hpp"
#include "lowprec/train/precision.hpp"

namespace lowprec::detail {

template <class Matmul, class Exec>
class layer_arithmetic {
  // A GPU multiplies as stored where a CPU may take integers.
  static constexpr bool takes_integers = product_arithmetic<Matmul> &&
                                         !std::same_as<Matmul, as_stored> &&
                                         backend<Exec>::is_host_memory;
  static constexpr bool is_inexact = takes_integers || !product_arithmetic<Matmul>;
  using usual = std::conditional_t<product_arithmetic<Matmul>, Matmul, as_stored>;

 public:
  /// These products too multiply the layer's own numbers from the next forward on, whatever the
  /// policy's `matmul` is.
  void keep_as_stored(std::initializer_list<nn::product> kept = {nn::product::forward,
                                                                 nn::product::input_gradient,
                                                                 nn::product::weight_gradient}) {
    for (const nn::product each : kept) kept_ |= bit_of(each);
  }

  /// Whether the guard has found that integers would spoil this product, and keeps it as stored.
  bool is_guarded(nn::product which) const {
    return takes_integers && (kept_ & bit_of(which)) == 0 &&
           (*training_)[static_cast<std::size_t>(which)].rejects_integers != 0;
  }

  // For diagnostics, which take a layer as const.
  error_samples& product_errors() const requires(!std::same_as<Matmul, as_stored>) {
    for (int i = 0; i < 3; ++i) errors_.by_product[i].is_guarded = is_guarded(nn::product{i});
    return errors_;
  }

 protected:
  // What a forward decides, for itself, its recomputation and its backward.
  struct pass_choices {
    std::uint32_t kept = 0;
    bool is_training = false;
    bool is_measured = false;
  };

  pass_choices choices_for(phase now) const {
    const bool is_training = now == phase::training;
    return {kept_, is_training, errors_.are_wanted && is_training};
  }
  void begin_pass(phase now) {
    if (!is_recomputing) pass_ = choices_for(now);
  }

  bool keeps(nn::product which) const { return (pass_.kept & bit_of(which)) != 0; }
  bool measures(nn::product which) const { return pass_.is_measured && errors_.lacks(which); }

  // `quantized` is the product over the operands that the policy has made, and `stored` the same
  // over the layer's own.
  template <class Arithmetic = usual, class Quantized, class Out>
  void multiply(const Exec& exec, const Quantized& quantized, const auto& stored, const Out& result,
                const auto& epilogue, product_part part = {}) {
    constexpr nn::product which = Quantized::which;
    if constexpr (is_inexact) {
      if (keeps(which) || guard_rejects<Arithmetic>(exec, stored, result, part)) {
        errors_.set_kept(which);
        return stored.template compute<as_stored>(exec, result, epilogue);
      }
      if (measures(which) && result.size() > 0)
        errors_.set(which, relative_error<Arithmetic>(exec, quantized, stored, result));
    }
    quantized.template compute<Arithmetic>(exec, result, epilogue);
  }

  // Both entries add to what the program has chosen, and a file may lack them.
  LOWPREC_DETAIL_SETUP void list_arithmetic(state_table& table, const std::string& name) {
    const std::string kept = name + "@kept_as_stored";
    if (table.is_loading ? table.is_in_file(kept) : kept_ != 0) {
      table.add(state_entry::of(kept, host_memory{}, &kept_));
      table.after_loading.emplace_back([this, before = kept_] { kept_ |= before; });
    }
    if constexpr (takes_integers) {
      const bool is_stored = !table.is_loading || table.is_in_file(name + "@guard");
      if (is_stored)
        table.add(state_entry::of(name + "@guard", host_memory{}, words(), {3, words_in_state}));
      table.after_loading.emplace_back([this, is_stored] {
        if (!is_stored) *training_ = {};  // other weights need other checks
        has_trained_ = true;
      });
    }
  }

  LOWPREC_DETAIL_SETUP void share_arithmetic(auto& optimizer, const std::string& name) {
    if constexpr (takes_integers)
      share_between_ranks(optimizer, {name + "@guard", words(), 3 * words_in_state, training_});
  }

  pass_choices pass_;

 private:
  using guard_states = std::array<guard_state, 3>;
  static constexpr index_t words_in_state = sizeof(guard_state) / sizeof(std::uint32_t);

  static std::uint32_t bit_of(nn::product which) { return 1U << static_cast<unsigned>(which); }
  std::uint32_t* words() { return reinterpret_cast<std::uint32_t*>(training_.get()); }

  // Evaluation goes on from a copy of the training's state, and so leaves no trace in a run.
  guard_states& states_of_pass() {
    if (pass_.is_training) return has_trained_ = true, *training_;
    if (std::exchange(has_trained_, false)) evaluation_ = *training_;
    return evaluation_;
  }

  template <class Arithmetic, class Product>
  bool guard_rejects([[maybe_unused]] const Exec& exec, [[maybe_unused]] const Product& product,
                     [[maybe_unused]] const auto& result, [[maybe_unused]] product_part part) {
    if constexpr (takes_integers) {
      constexpr auto which = static_cast<std::size_t>(Product::which);
      constexpr bool is_forward = Product::which == nn::product::forward;
      if (is_forward && is_recomputing) part = repeated_product;
      guard_states& states = states_of_pass();
      guard& own = guards_[which];
      const bool rejects = own.rejects<Arithmetic>(states[which], exec, product, result, part);
      // Other data gives other gradients too.
      if (is_forward && part.is_first && own.saw_growth())
        states[1].calls_to_wait = states[2].calls_to_wait = 0;
      return rejects;
    } else {
      return false;
    }
  }

  // Computes the product in both ways, into memory of its own.
  template <class Arithmetic, class Out>
  static double relative_error(const Exec& exec, const auto& quantized, const auto& stored,
                               const Out& like) {
    buffer<float, Exec> memory(0, exec);
    buffer<float, Exec> total(1, exec);
    const auto sums = memory.shaped(like.shape());
    const auto norm = [&] {
      gemm(exec, view(sums.data(), 1, sums.size()), view(sums.data(), sums.size(), 1),
           view(total.data(), 1, 1));
      return std::sqrt(double{fetch(exec, total.data())});
    };
    stored.template compute<as_stored>(exec, sums, axpby{});
    const double exact = norm();
    quantized.template compute<Arithmetic>(exec, sums, axpby{.beta = -1});
    return exact > 0 ? norm() / exact : -1;
  }

  std::uint32_t kept_ = 0;
  mutable error_samples errors_;

  std::array<guard, takes_integers ? 3 : 0> guards_;
  std::shared_ptr<guard_states> training_ =
      takes_integers ? std::make_shared<guard_states>() : nullptr;
  guard_states evaluation_{};
  bool has_trained_ = true;  // since `evaluation_` was copied
};

}  // namespace lowprec::detail
