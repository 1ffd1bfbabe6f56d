// A layer's weights and their gradient.
#pragma once

#include <cstddef>
#include <string>
#include <utility>

#include "lowprec/core/buffer.hpp"
#include "lowprec/core/state.hpp"
#include "lowprec/ops/fill.hpp"
#include "lowprec/train/optimizer/registry.hpp"
#include "lowprec/train/precision.hpp"

namespace lowprec::nn {

/// A named tensor of weights with its gradient, in the executor's memory.
template <class P, std::size_t Rank, class Exec = parallel>
class parameter {
  static_assert(detail::check_precision<P>());

 public:
  /// Filled with zeros.
  LOWPREC_DETAIL_SETUP parameter(std::string name, const index_t (&shape)[Rank],
                                 const Exec& exec = {})
      : name_(std::move(name)),
        value_memory_(exec),
        gradient_memory_(0, exec),
        values_(value_memory_.for_writing(shape)),
        gradient_(gradient_memory_.shaped(shape)) {}

  /// Draws from the uniform distribution within plus and minus `bound`. The seed and the name fix
  /// the draw, on any back end.
  LOWPREC_DETAIL_SETUP void fill_uniform(float bound, counter seed) {
    lowprec::fill_uniform(executor(), for_writing(), bound, counters(seed));
  }

  /// The same from the normal distribution about zero.
  LOWPREC_DETAIL_SETUP void fill_normal(float deviation, counter seed) {
    lowprec::fill_normal(executor(), for_writing(), deviation, counters(seed));
  }

  void fill(float value) { lowprec::fill(executor(), for_writing(), value); }

  /// A group is optional.
  template <class Optimizer, class... Group>
  LOWPREC_DETAIL_SETUP void add_to(Optimizer& optimizer, Group... group) {
    optimizer.add(name_, values(), gradient_, group...);
  }

  LOWPREC_DETAIL_SETUP void list_state(state_list& state) {
    state.add(named(name_, values_, executor()));
  }

  const std::string& name() const { return name_; }
  array_view<typename P::weight, Rank> values() {
    is_shared_ = true;
    return values_;
  }
  array_view<const typename P::weight, Rank> values() const { return values_; }
  array_view<typename P::gradient, Rank> gradient() { return gradient_; }
  array_view<const typename P::gradient, Rank> gradient() const { return gradient_; }

  // For the layers.
  detail::memory_record& record() { return *value_memory_.record(); }
  detail::version_stamp stamp() const { return detail::version_stamp(value_memory_.record()); }
  bool may_differ_from(const detail::version_stamp& earlier) const {
    return is_shared_ || earlier.is_stale();
  }

 private:
  const Exec& executor() const { return gradient_memory_.executor(); }
  array_view<typename P::weight, Rank> for_writing() {
    return value_memory_.for_writing(values_.shape());
  }

  // An optimizer rounds this tensor with the same stream, from step 1 on.
  stochastic counters(counter seed) const { return {seed, detail::stream_of(name_), 0}; }

  std::string name_;
  detail::tracked_buffer<typename P::weight, Exec> value_memory_;
  buffer<typename P::gradient, Exec> gradient_memory_;
  array_view<typename P::weight, Rank> values_;
  array_view<typename P::gradient, Rank> gradient_;
  bool is_shared_ = false;  // somebody has a view to write through, which no stamp would show
};

}  // namespace lowprec::nn
