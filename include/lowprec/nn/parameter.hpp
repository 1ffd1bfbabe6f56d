// A layer's weights and their gradient.
#pragma once

#include <cstddef>
#include <string>
#include <utility>

#include "lowprec/core/buffer.hpp"
#include "lowprec/core/state.hpp"
#include "lowprec/ops/fill.hpp"
#include "lowprec/train/precision.hpp"
#include "lowprec/train/registry.hpp"

namespace lowprec::nn {

/// A named tensor of weights with its gradient, in the executor's memory.
template <class P, std::size_t Rank, class Exec = parallel>
class parameter {
  static_assert(detail::check_precision<P>());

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
    lowprec::fill_uniform(executor(), values_, bound, counters(seed));
  }

  /// The same from the normal distribution about zero.
  void fill_normal(float deviation, counter seed) {
    lowprec::fill_normal(executor(), values_, deviation, counters(seed));
  }

  void fill(float value) { lowprec::fill(executor(), values_, value); }

  /// A group is optional.
  template <class Optimizer, class... Group>
  void add_to(Optimizer& optimizer, Group... group) {
    optimizer.add(name_, values_, gradient_, group...);
  }

  void list_state(state_list& state) { state.add(named(name_, values_, executor())); }

  const std::string& name() const { return name_; }
  array_view<typename P::weight, Rank> values() { return values_; }
  array_view<const typename P::weight, Rank> values() const { return values_; }
  array_view<typename P::gradient, Rank> gradient() { return gradient_; }
  array_view<const typename P::gradient, Rank> gradient() const { return gradient_; }

 private:
  const Exec& executor() const { return value_memory_.executor(); }

  // An optimizer rounds this tensor with the same stream, from step 1 on.
  stochastic counters(counter seed) const { return {seed, detail::stream_of(name_), 0}; }

  std::string name_;
  buffer<typename P::weight, Exec> value_memory_;
  buffer<typename P::gradient, Exec> gradient_memory_;
  array_view<typename P::weight, Rank> values_;
  array_view<typename P::gradient, Rank> gradient_;
};

}  // namespace lowprec::nn
