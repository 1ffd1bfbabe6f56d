// A layer's weights and their gradient.
#pragma once

#include <cstddef>
#include <string>
#include <utility>

#include "lowprec/core/buffer.hpp"
#include "lowprec/core/state.hpp"
#include "lowprec/ops/launch.hpp"
#include "lowprec/train/registry.hpp"

namespace lowprec {
namespace detail {

template <class T>
struct uniform_body {
  T* values;
  float bound;
  stochastic source;

  template <class Team>
  LOWPREC_LANEWISE void operator()(const Team& team, index_t begin, index_t end) const {
    const noise numbers(source);
    team.each(begin, end, [&](const typename Team::cursor& at) LOWPREC_INLINE {
      // Odd integers of 24 bits are symmetric about 2^23, and exact in a float.
      const auto odd = (numbers.at<typename Team::bits>(at.index) >> 8) | 1U;
      at.store(values, (lane::to_float(odd) - 0x1p23F) * (bound * 0x1p-23F));
    });
  }
};

}  // namespace detail

namespace nn {

/// A named tensor of weights with its gradient, in the executor's memory.
template <class P, std::size_t Rank, class Exec = parallel>
class parameter {
 public:
  /// Filled with zeros.
  parameter(std::string name, const index_t (&shape)[Rank], const Exec& exec = {})
      : name_(std::move(name)),
        value_memory_(0, exec),
        gradient_memory_(0, exec),
        values_(value_memory_.shaped(shape)),
        gradient_(gradient_memory_.shaped(shape)) {}

  /// Draws from the uniform distribution within plus and minus `bound`. The seed and the name fix
  /// the draw, on any back end.
  void fill_uniform(float bound, counter seed) {
    // An optimizer rounds this tensor with the same stream, from step 1 on.
    const stochastic source{.seed = seed, .stream = detail::stream_of(name_), .step = 0};
    detail::map(value_memory_.executor(), values_.size(),
                detail::uniform_body<typename P::weight>{values_.data(), bound, source});
  }

  /// A group is optional.
  template <class Optimizer, class... Group>
  void add_to(Optimizer& optimizer, Group... group) {
    optimizer.add(name_, values_, gradient_, group...);
  }

  void list_state(state_list& state) { state.add(named(name_, values_, value_memory_.executor())); }

  const std::string& name() const { return name_; }
  array_view<typename P::weight, Rank> values() { return values_; }
  array_view<const typename P::weight, Rank> values() const { return values_; }
  array_view<typename P::gradient, Rank> gradient() { return gradient_; }
  array_view<const typename P::gradient, Rank> gradient() const { return gradient_; }

 private:
  std::string name_;
  buffer<typename P::weight, Exec> value_memory_;
  buffer<typename P::gradient, Exec> gradient_memory_;
  array_view<typename P::weight, Rank> values_;
  array_view<typename P::gradient, Rank> gradient_;
};

}  // namespace nn
}  // namespace lowprec
