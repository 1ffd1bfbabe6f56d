// Where a branch rejoins the path that went around it.
#pragma once

#include <cstddef>
#include <string>
#include <utility>

#include "lowprec/nn/layer.hpp"
#include "lowprec/ops/elementwise.hpp"

namespace lowprec {
namespace detail {

struct lanewise_sum : plus {
  static constexpr bool lanewise = true;
};

}  // namespace detail

namespace nn {

/// Forwards, it adds the two paths' results. Both then take the gradient of that sum as it is, and
/// backwards it adds what they make of it, which is the gradient of their common input.
template <class P, class Exec = parallel>
class residual {
  static_assert(detail::check_precision<P>());

 public:
  using activation = typename P::activation;

  explicit residual(std::string name = "residual", const Exec& exec = {})
      : name_(std::move(name)), output_(exec), input_gradient_(0, exec) {}

  /// The result is valid until the next forward.
  template <class A, class B, std::size_t Rank>
  array_view<const activation, Rank> forward(const array_view<A, Rank>& around,
                                             const array_view<B, Rank>& branch) {
    return sum(around, branch, [&] { return output_.for_writing(around.shape()); });
  }

  /// The result is valid until the next backward.
  template <class A, class B, std::size_t Rank>
  array_view<const activation, Rank> backward(const array_view<A, Rank>& from_around,
                                              const array_view<B, Rank>& from_branch) {
    return sum(from_around, from_branch,
               [&] { return input_gradient_.shaped(from_around.shape()); });
  }

  const std::string& name() const { return name_; }
  void list_state(state_list& /*state*/) {}

 private:
  template <class A, class B, std::size_t Rank, class Allocate>
  array_view<activation, Rank> sum(const array_view<A, Rank>& around,
                                   const array_view<B, Rank>& branch,
                                   const Allocate& allocate) const {
    const Exec& exec = input_gradient_.executor();
    detail::check_activations<activation>(name_, exec, "the path around", around);
    detail::check_activations<activation>(name_, exec, "the branch", branch);
    detail::check_shape(name_, "the branch", branch, around.shape());
    const auto result = allocate();
    detail::check_in_place_or_apart(name_, result, around);
    detail::check_in_place_or_apart(name_, result, branch);
    detail::transform_arrays(exec, result.size(), detail::lanewise_sum{}, nearest_even{},
                             no_saturate{}, result.data(),
                             static_cast<const activation*>(around.data()),
                             static_cast<const activation*>(branch.data()));
    return result;
  }

  std::string name_;
  detail::tracked_buffer<activation, Exec> output_;
  buffer<activation, Exec> input_gradient_;
};

}  // namespace nn
}  // namespace lowprec
