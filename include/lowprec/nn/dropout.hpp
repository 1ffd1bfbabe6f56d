// Dropout. The mask is a function of counters, so the backward pass draws it again.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>

#include "lowprec/nn/layer.hpp"
#include "lowprec/nn/pass_noise.hpp"
#include "lowprec/ops/dropout_mask.hpp"
#include "lowprec/ops/launch.hpp"
#include "lowprec/train/optimizer/registry.hpp"

namespace lowprec {
namespace detail {

// The counters of a layer's masks, which move on with each training pass.
template <class Exec>
class dropout_counters {
 public:
  dropout_counters(const std::string& name, float rate, counter seed, counter rank,
                   const Exec& exec)
      : rate_(rate), rank_(rank), noise_(stream_of(name), seed, exec) {
    check_range(name, "the rate", rate, rate >= 0 && rate <= 1, "from 0 to 1");
  }

  void begin_pass(phase now) {
    drops_ = now == phase::training;
    if (drops_ && !is_recomputing) noise_.advance();
  }
  // Of the latest pass, over `size` elements.
  float rate() const { return drops_ ? rate_ : 0; }
  stochastic for_size(index_t size) const {
    return noise_.from(rank_ * static_cast<std::uint64_t>(size));
  }

  LOWPREC_DETAIL_SETUP void list_state(state_table& table, const std::string& name) {
    noise_.list_state(table, name);
  }

 private:
  float rate_;
  std::uint64_t rank_;
  bool drops_ = false;
  pass_noise<Exec> noise_;
};

template <class T>
struct dropout_body {
  const T* source;
  nn::gradient_target<T> target;
  float rate;
  stochastic counters;

  template <class Team>
  LOWPREC_LANEWISE void operator()(const Team& team, index_t begin, index_t end) const {
    const dropout_mask mask(rate, counters);
    team.each(begin, end, [&](const typename Team::cursor& at) LOWPREC_INLINE {
      target.put(at, at.load(source) * mask.factors(at));
    });
  }
};

}  // namespace detail

namespace nn {

struct dropout_settings {
  counter seed = 0;
  /// In data-parallel training, ranks with equal batches draw the masks of their joined batch.
  counter rank = 0;
};

/// In training, zeroes each element with probability `rate` and divides the rest by `1 - rate`.
/// The mask depends on the seed, the name and the number of training passes so far.
template <class P, class Exec = parallel>
class dropout : public layer<dropout<P, Exec>, P, Exec> {
  using base = layer<dropout, P, Exec>;
  friend base;

 public:
  using typename base::activation;
  static constexpr bool lends_output = true;

  dropout(const std::string& name, float rate, const dropout_settings& settings = {},
          const Exec& exec = {})
      : base(name, exec), counters_(name, rate, settings.seed, settings.rank, exec) {}

  /// The result is valid until the next forward.
  template <class X, std::size_t Rank>
  array_view<const activation, Rank> forward(const array_view<X, Rank>& x,
                                             phase now = phase::training) {
    const auto y = this->begin_forward(x, x.shape(), now);
    counters_.begin_pass(now);
    mask(x.data(), {y.data(), false}, x.size());
    return this->end_forward(y);
  }

  LOWPREC_DETAIL_SETUP void list_state(state_list& state) {
    counters_.list_state(state.table(), this->name());
  }

 private:
  void propagate(const auto& dy, const auto& dx, const backward_options& options) {
    if (options.input == write::skip) return;
    mask(dy.data(), {dx.data(), options.input == write::add}, dy.size());
  }

  void mask(const activation* source, gradient_target<activation> target, index_t size) {
    launch_ranges(this->executor(), size,
                  detail::dropout_body<activation>{source, target, counters_.rate(),
                                                   counters_.for_size(size)});
  }

  detail::dropout_counters<Exec> counters_;
};

}  // namespace nn
}  // namespace lowprec
