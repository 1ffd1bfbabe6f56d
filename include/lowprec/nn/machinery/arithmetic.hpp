// Which of a layer's three products take the policy's arithmetic, and what that costs each of them.
#pragma once

#include <cmath>
#include <concepts>
#include <cstdint>
#include <initializer_list>
#include <memory>
#include <string>
#include <type_traits>

#include "lowprec/core/buffer.hpp"
#include "lowprec/core/pass_memory.hpp"
#include "lowprec/core/state.hpp"
#include "lowprec/nn/machinery/layer_guards.hpp"
#include "lowprec/train/precision.hpp"

namespace lowprec::detail {

template <class Matmul, class Exec>
class layer_arithmetic {
  static constexpr bool has_guards = takes_integers<Matmul, Exec>;
  static constexpr bool is_inexact = has_guards || !product_arithmetic<Matmul>;
  using usual = std::conditional_t<product_arithmetic<Matmul>, Matmul, as_stored>;

 public:
  /// These products too multiply the layer's own numbers from the next forward on, whatever the
  /// policy's `matmul` is.
  void keep_as_stored(std::initializer_list<nn::product> kept = {nn::product::forward,
                                                                 nn::product::input_gradient,
                                                                 nn::product::weight_gradient}) {
    for (const nn::product each : kept) lasting_->kept |= bit_of(each);
  }

  /// Whether the guard has found that integers would spoil this product, and keeps it as stored.
  bool is_guarded([[maybe_unused]] nn::product which) const {
    if constexpr (has_guards) {
      return (lasting_->kept & bit_of(which)) == 0 && lasting_->guards.keeps_out(which);
    } else {
      return false;
    }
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
    return {lasting_->kept, is_training, errors_.are_wanted && is_training};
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

  LOWPREC_DETAIL_SETUP void list_arithmetic(state_table& table, const std::string& name) {
    lasting_->list_state(table, name);
  }

  // A layer may have no other state than this, so its optimizer's checkpoint alone resumes it.
  LOWPREC_DETAIL_SETUP void share_arithmetic(auto& optimizer, const std::string& name) {
    if constexpr (is_inexact) {
      rank_state state{name + "@kept_as_stored", &lasting_->kept, 0, lasting_};
      if constexpr (has_guards) state = lasting_->guards.for_ranks(name, lasting_);
      state.list_state = [own = lasting_.get(), name](state_table& table) {
        own->list_state(table, name);
      };
      share_between_ranks(optimizer, state);
    }
  }

  pass_choices pass_;

 private:
  struct no_guards {
    static void list_state(state_table& /*table*/, const std::string& /*name*/) {}
  };

  // The choices that outlast a pass. They stay put if the layer moves.
  struct lasting_choices {
    std::uint32_t kept = 0;
    std::conditional_t<has_guards, layer_guards, no_guards> guards;

    // A file adds to what the program has kept as stored.
    LOWPREC_DETAIL_SETUP void list_state(state_table& table, const std::string& layer) {
      const std::string name = layer + "@kept_as_stored";
      if (table.is_loading ? table.is_in_file(name) : kept != 0) {
        table.add(state_entry::of(name, host_memory{}, &kept));
        table.after_loading.emplace_back([this, before = kept] { kept |= before; });
      }
      guards.list_state(table, layer);
    }
  };

  static std::uint32_t bit_of(nn::product which) { return 1U << static_cast<unsigned>(which); }

  template <class Arithmetic, class Product>
  bool guard_rejects([[maybe_unused]] const Exec& exec, [[maybe_unused]] const Product& product,
                     [[maybe_unused]] const auto& result, [[maybe_unused]] product_part part) {
    if constexpr (has_guards) {
      if (Product::which == nn::product::forward && is_recomputing) part = repeated_product;
      return lasting_->guards.template reject<Arithmetic>(exec, product, result, part,
                                                          pass_.is_training);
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

  std::shared_ptr<lasting_choices> lasting_ = std::make_shared<lasting_choices>();
  mutable error_samples errors_;
};

}  // namespace lowprec::detail
