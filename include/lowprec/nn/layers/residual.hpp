// The residual connection.
#pragma once

#include <cstddef>
#include <string>
#include <utility>

#include "lowprec/nn/layer.hpp"
#include "lowprec/nn/layers/residual_stream.hpp"
#include "lowprec/ops/activation.hpp"

namespace lowprec {
namespace detail {

// It is `transform` without the kernel for strided arrays, which a layer would never run.
template <class T, class Exec, class A, class B, std::size_t Rank>
array_view<const T, Rank> add_into(std::string_view layer, pass_buffer<T, Exec>& memory,
                                   const array_view<A, Rank>& skip,
                                   const array_view<B, Rank>& branch) {
  check_activations<T>(layer, memory.executor(), "the skip path", skip);
  check_activations<T>(layer, memory.executor(), "the branch", branch);
  check_shape(layer, "the branch", branch, skip.shape());
  const auto sum = memory.shaped(skip.shape());
  check_in_place_or_apart(layer, sum, skip);
  check_in_place_or_apart(layer, sum, branch);
  transform_arrays(memory.executor(), sum.size(), add{}, nearest_even{}, no_saturate{}, sum.data(),
                   static_cast<const T*>(skip.data()), static_cast<const T*>(branch.data()));
  return sum;
}

}  // namespace detail

namespace nn {

/// `y = x + f(x)`. `forward` adds the skip path and the branch. Give `dy` to the backward of both
/// paths, and `backward` adds their results, which is `dx`.
template <class P, class Exec = parallel>
class residual : public module<residual<P, Exec>> {
  static_assert(detail::check_precision<P>());

 public:
  using activation = typename P::activation;

  explicit residual(std::string name = "residual", const Exec& exec = {})
      : name_(std::move(name)),
        output_(exec, detail::lifetime::unless_saved),
        input_gradient_(exec) {}

  /// The result is valid until the next forward.
  template <class A, class B, std::size_t Rank>
  array_view<const activation, Rank> forward(const array_view<A, Rank>& skip,
                                             const array_view<B, Rank>& branch) {
    return detail::add_into(name_, output_, skip, branch);
  }

  /// The value of a stream, for a layer other than a norm.
  template <std::size_t Rank>
  array_view<const activation, Rank> forward(const residual_stream<P, Rank>& x) {
    return x.has_branch() ? forward(x.skip(), x.branch()) : x.skip();
  }

  /// The result is valid until the next backward.
  template <class A, class B, std::size_t Rank>
  array_view<const activation, Rank> backward(const array_view<A, Rank>& d_skip,
                                              const array_view<B, Rank>& d_branch) {
    return detail::add_into(name_, input_gradient_, d_skip, d_branch);
  }

  const std::string& name() const { return name_; }

 private:
  std::string name_;
  detail::pass_buffer<activation, Exec> output_;
  detail::pass_buffer<activation, Exec> input_gradient_;
};

}  // namespace nn
}  // namespace lowprec
