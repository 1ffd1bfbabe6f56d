// Dropout as a layer.
#pragma once

#include <cstddef>
#include <string>

#include "lowprec/nn/layer.hpp"
#include "lowprec/nn/noise.hpp"
#include "lowprec/ops/dropout.hpp"

namespace lowprec {
namespace detail {

// The rate and the noise of a layer's masks, which move on with each training pass.
template <class Exec>
class dropout_masks {
 public:
  LOWPREC_DETAIL_SETUP dropout_masks(const std::string& name, float rate,
                                     const nn::noise_settings& settings, const Exec& exec)
      : noise(name, settings, exec), rate_(rate) {
    check_fraction(name, "the rate", rate);
  }

  void begin_pass(phase now) {
    drops_ = now == phase::training;
    if (drops_) noise.advance();
  }
  float training_rate() const { return rate_; }
  float rate() const { return drops_ ? rate_ : 0; }  // of the latest pass

  // Applies the latest pass's mask, to its input or to its gradient.
  template <class T>
  void apply(const Exec& exec, index_t size, const T* source, T* target, bool adds = false) const {
    run_dropout(exec, size, source, {target, adds}, rate(), noise.counters(size));
  }

  LOWPREC_DETAIL_SETUP void add_to(auto& optimizer) {
    if (rate_ > 0) noise.add_to(optimizer);
  }

  nn::noise<Exec> noise;

 private:
  float rate_;
  bool drops_ = false;
};

}  // namespace detail

namespace nn {

using dropout_settings = noise_settings;

/// In training, zeroes each element with probability `rate` and divides the rest by `1 - rate`.
/// The mask depends on the seed, the name and the number of training passes so far.
template <class P, class Exec = parallel>
class dropout : public layer<dropout<P, Exec>, P, Exec> {
  using base = layer<dropout, P, Exec>;
  friend base;

 public:
  using typename base::activation;
  static constexpr bool lends_output = true;

  LOWPREC_DETAIL_SETUP dropout(const std::string& name, float rate,
                               const dropout_settings& settings = {}, const Exec& exec = {})
      : base(name, exec), masks_(name, rate, settings, exec) {}

  /// The result is valid until the next forward.
  template <class X, std::size_t Rank>
  array_view<const activation, Rank> forward(const array_view<X, Rank>& x,
                                             phase now = phase::training) {
    const auto y = this->begin_forward(x, x.shape(), now);
    masks_.begin_pass(now);
    masks_.apply(this->executor(), x.size(), x.data(), y.data());
    return this->end_forward(y);
  }

  template <class Optimizer, class... Group>
  LOWPREC_DETAIL_SETUP void add_to(Optimizer& optimizer, Group... /*group*/) {
    masks_.add_to(optimizer);
  }
  LOWPREC_DETAIL_SETUP void list_state(state_list& state) {
    state.add(masks_.noise);
    state.table().add_setting(this->name() + "@dropout",
                              detail::training_setting(masks_.training_rate()));
  }

 private:
  void propagate(const auto& dy, const auto& dx, const backward_options& options) {
    if (options.input == write::skip) return;
    masks_.apply(this->executor(), dy.size(), dy.data(), dx.data(), options.input == write::add);
  }

  detail::dropout_masks<Exec> masks_;
};

}  // namespace nn
}  // namespace lowprec
