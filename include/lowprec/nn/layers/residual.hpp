// The residual connection.
#pragma once

#include <cstddef>
#include <string>
#include <utility>

#include "lowprec/nn/layer.hpp"
#include "lowprec/nn/layers/residual_stream.hpp"

namespace lowprec {
namespace detail {

template <class T>
struct residual_body {
  const T* skip;
  const T* branch;
  T* sum;

  template <class Team>
  LOWPREC_LANEWISE void operator()(const Team& team, index_t begin, index_t end) const {
    team.each(begin, end, [&](const typename Team::cursor& at) LOWPREC_INLINE {
      at.store(sum, at.load(skip) + at.load(branch));
    });
  }
};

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
    return sum(skip, branch, [&] { return output_.shaped(skip.shape()); });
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
    return sum(d_skip, d_branch, [&] { return input_gradient_.shaped(d_skip.shape()); });
  }

  const std::string& name() const { return name_; }

 private:
  template <class A, class B, std::size_t Rank, class Allocate>
  array_view<activation, Rank> sum(const array_view<A, Rank>& skip,
                                   const array_view<B, Rank>& branch,
                                   const Allocate& allocate) const {
    const Exec& exec = input_gradient_.executor();
    detail::check_activations<activation>(name_, exec, "the skip path", skip);
    detail::check_activations<activation>(name_, exec, "the branch", branch);
    detail::check_shape(name_, "the branch", branch, skip.shape());
    const auto result = allocate();
    detail::check_in_place_or_apart(name_, result, skip);
    detail::check_in_place_or_apart(name_, result, branch);
    launch_ranges(exec, result.size(),
                  detail::residual_body<activation>{skip.data(), branch.data(), result.data()});
    return result;
  }

  std::string name_;
  detail::pass_buffer<activation, Exec> output_;
  detail::pass_buffer<activation, Exec> input_gradient_;
};

}  // namespace nn
}  // namespace lowprec
