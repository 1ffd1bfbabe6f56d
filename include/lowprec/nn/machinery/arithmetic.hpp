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
#include "lowprec/core/state.hpp"
#include "lowprec/nn/pass_info.hpp"
#include "lowprec/ops/product_guard.hpp"
#include "lowprec/train/diagnostics/product_errors.hpp"
#include "lowprec/train/optimizer/rank_state.hpp"
#include "lowprec/train/precision.hpp"

namespace lowprec::detail {

// For diagnostics. It takes a product, so that it needs no kernel of its own.
template <class T, class Exec>
double euclidean_norm(const buffer<T, Exec>& all) {
  buffer<float, Exec> squares(1, all.executor());
  gemm(all.executor(), view(all.data(), 1, all.size()), view(all.data(), all.size(), 1),
       view(squares.data(), 1, 1));
  return std::sqrt(double{fetch(all.executor(), squares.data())});
}

template <class Matmul, class Exec>
class layer_arithmetic {
  static constexpr bool has_guards = takes_integers<Matmul, Exec>;
  static constexpr bool is_inexact = has_guards || !product_arithmetic<Matmul>;
  using usual = std::conditional_t<product_arithmetic<Matmul>, Matmul, as_stored>;

 public:
  /// These products too multiply the layer's own numbers from the next forward on, whatever the
  /// policy's `matmul` is.
  void keep_as_stored(std::initializer_list<product> kept = {
                          product::forward, product::input_gradient, product::weight_gradient}) {
    for (const product each : kept) lasting_->kept |= bit_of(each);
  }

  /// Whether the guard has found that integers would spoil this product, and keeps it as stored.
  bool is_guarded(product which) const {
    return (lasting_->kept & bit_of(which)) == 0 && lasting_->guard.is_guarded(which);
  }

  // For diagnostics, which take a layer as const.
  error_samples& product_errors() const requires(!std::same_as<Matmul, as_stored>) {
    for (int i = 0; i < 3; ++i) errors_.by_product[i].is_guarded = is_guarded(product{i});
    return errors_;
  }

  // These four are for the functions of ops/. `quantized` is the product over the operands that an
  // fp8 policy has made, and `stored` the same over the layer's own.

  // Whether the product may now take the policy's arithmetic. Call it once for each time that the
  // product is computed.
  template <class Arithmetic, class Product>
  bool allows(const Exec& exec, const Product& stored, const auto& result, product_part part,
              const auto& quantized) {
    constexpr product which = Product::which;
    bool is_kept = keeps(which);
    if constexpr (has_guards)
      is_kept = is_kept || lasting_->guard.template rejects<Arithmetic>(exec, stored, result,
                                                                        pass_.guard, part);
    if (is_kept) {
      errors_.set_kept(which);
    } else if (measures(which) && result.size() > 0) {
      errors_.set(which, relative_error<Arithmetic>(exec, quantized, stored, result));
    }
    return !is_kept;
  }
  template <class Arithmetic>
  bool allows(const Exec& exec, const auto& stored, const auto& result) {
    return allows<Arithmetic>(exec, stored, result, {}, stored);
  }

  template <class Arithmetic = usual>
  void multiply(const Exec& exec, const auto& stored, const auto& result, const auto& epilogue,
                product_part part, const auto& quantized) {
    if constexpr (is_inexact) {
      if (!allows<Arithmetic>(exec, stored, result, part, quantized))
        return stored.template compute<as_stored>(exec, result, epilogue);
    }
    quantized.template compute<Arithmetic>(exec, result, epilogue);
  }
  template <class Arithmetic = usual>
  void multiply(const Exec& exec, const auto& stored, const auto& result, const auto& epilogue,
                product_part part = {}) {
    multiply<Arithmetic>(exec, stored, result, epilogue, part, stored);
  }

 protected:
  // What a forward decides, for itself, its recomputation and its backward.
  struct pass_choices {
    std::uint32_t kept = 0;
    bool is_measured = false;
    guard_options guard;
  };

  pass_choices choices_for(phase now) const {
    const bool is_training = now == phase::training;
    return {lasting_->kept, errors_.are_wanted && is_training, {.is_evaluation = !is_training}};
  }
  void begin_pass(phase now) {
    if (!nn::current_pass().is_recomputation) pass_ = choices_for(now);
  }

  bool keeps(product which) const { return (pass_.kept & bit_of(which)) != 0; }
  bool measures(product which) const { return pass_.is_measured && errors_.lacks(which); }

  LOWPREC_DETAIL_SETUP void list_arithmetic(state_list& state, const std::string& name) {
    lasting_->list_state(state, name);
  }

  // A layer may have no other state than this, so its optimizer's checkpoint alone resumes it.
  LOWPREC_DETAIL_SETUP void share_arithmetic(auto& optimizer, const std::string& name) {
    if constexpr (is_inexact) {
      const auto list = [own = lasting_.get(), name](state_table& table) {
        state_list state(table);
        own->list_state(state, name);
      };
      share_between_ranks(optimizer, {name + (has_guards ? "@guard" : "@kept_as_stored"),
                                      lasting_->guard.words(),
                                      has_guards ? product_guard::word_count : 0,
                                      lasting_,
                                      {},
                                      list});
    }
  }

  pass_choices pass_;

 private:
  // The choices that outlast a pass. They stay put if the layer moves.
  struct lasting_choices {
    std::uint32_t kept = 0;
    product_guard guard;

    // A file adds to what the program has kept as stored.
    LOWPREC_DETAIL_SETUP void list_state(state_list& state, const std::string& layer) {
      state_table& table = state.table();
      const std::string name = layer + "@kept_as_stored";
      if (table.is_loading ? table.is_in_file(name) : kept != 0) {
        table.add(state_entry::of(name, host_memory{}, &kept));
        table.after_loading.emplace_back([this, before = kept] { kept |= before; });
      }
      if constexpr (has_guards) guard.list_state(state, layer);
    }
  };

  static std::uint32_t bit_of(product which) { return 1U << static_cast<unsigned>(which); }

  // Computes the product in both ways, into memory of its own.
  template <class Arithmetic, class Out>
  static double relative_error(const Exec& exec, const auto& quantized, const auto& stored,
                               const Out& like) {
    buffer<float, Exec> memory(0, exec);
    const auto sums = memory.shaped(like.shape());
    stored.template compute<as_stored>(exec, sums, axpby{});
    const double exact = euclidean_norm(memory);
    quantized.template compute<Arithmetic>(exec, sums, axpby{.beta = -1});
    return exact > 0 ? euclidean_norm(memory) / exact : -1;
  }

  std::shared_ptr<lasting_choices> lasting_ = std::make_shared<lasting_choices>();
  mutable error_samples errors_;
};

}  // namespace lowprec::detail
