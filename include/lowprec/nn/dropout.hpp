// Dropout. The mask is a function of counters, so the backward pass draws it again.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>

#include "lowprec/nn/layer.hpp"
#include "lowprec/ops/launch.hpp"
#include "lowprec/train/optimizer/registry.hpp"

namespace lowprec {
namespace detail {

struct increment_kernel {
  std::uint64_t* count;

  template <class Team>
  LOWPREC_LANEWISE void operator()(const Team& team, index_t /*item*/) const {
    if (team.leads()) ++*count;
  }
};

template <class T>
struct dropout_body {
  const T* source;
  nn::gradient_target<T> target;
  float rate;
  stochastic counters;

  template <class Team>
  LOWPREC_LANEWISE void operator()(const Team& team, index_t begin, index_t end) const {
    const noise numbers(counters);
    const auto threshold = static_cast<std::uint32_t>(rate * 0x1p24F);
    const float gain = rate < 1 ? 1 / (1 - rate) : 0;
    team.each(begin, end, [&](const typename Team::cursor& at) LOWPREC_INLINE {
      const auto drops = (numbers.at<typename Team::bits>(at.index) >> 8) < threshold;
      // A product, as in PyTorch, so that a dropped infinity is still seen, as NaN.
      target.put(at, at.load(source) * lane::select(drops, typename Team::lanes(0.0F), gain));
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

  dropout(const std::string& name, float rate, const dropout_settings& settings = {},
          const Exec& exec = {})
      : base(name, exec),
        rate_(rate),
        seed_(settings.seed),
        rank_(settings.rank),
        passes_(1, exec) {
    detail::check_range(name, "the rate", rate, rate >= 0 && rate <= 1, "from 0 to 1");
  }

  /// The result is valid until the next forward.
  template <class X, std::size_t Rank>
  array_view<const activation, Rank> forward(const array_view<X, Rank>& x,
                                             phase now = phase::training) {
    const auto y = this->begin_forward(x, x.shape(), now);
    phase_ = now;
    if (now == phase::training) {
      launch(this->executor(), 1, 1, detail::increment_kernel{passes_.data()});
    }
    mask(x.data(), {y.data(), false}, x.size());
    return this->end_forward(y);
  }

  LOWPREC_DETAIL_SETUP void list_state(state_list& state) {
    using entry = detail::state_entry;
    state.table().add(
        entry::of(this->name() + "@passes", this->executor(), passes_.data()).or_zeros());
    state.table().add(
        entry::of(this->name() + "@seed", detail::host_memory{}, &seed_).or_else([] {}));
  }

 private:
  void propagate(const auto& dy, const auto& dx, const backward_options& options) {
    if (options.input == write::skip) return;
    mask(dy.data(), {dx.data(), options.input == write::add}, dy.size());
  }

  void mask(const activation* source, gradient_target<activation> target, index_t size) {
    const stochastic counters{seed_, detail::stream_of(this->name()), passes_.data(),
                              rank_ * static_cast<std::uint64_t>(size)};
    launch_ranges(this->executor(), size,
                  detail::dropout_body<activation>{
                      source, target, phase_ == phase::training ? rate_ : 0, counters});
  }

  float rate_;
  std::uint64_t seed_;
  std::uint64_t rank_;
  phase phase_ = phase::training;
  buffer<std::uint64_t, Exec> passes_;
};

}  // namespace nn
}  // namespace lowprec
