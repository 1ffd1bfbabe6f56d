// The residual stream of a transformer, whose sums the norms compute.
#pragma once

#include <cstddef>

#include "lowprec/ops/machinery/checks.hpp"

namespace lowprec::nn {

/// An array of activations to which a branch may still have to be added. Adding one computes
/// nothing: the norm that next reads the stream adds it in its own pass over memory. The stream
/// holds views, so both arrays must stay as they are until then.
template <class P, std::size_t Rank = 2>
class residual_stream {
 public:
  using array = array_view<const typename P::activation, Rank>;

  template <class X>
  residual_stream(const array_view<X, Rank>& x) : skip_(x) {}

  residual_stream& operator+=(const array& branch) {
    constexpr const char* name = "residual_stream";
    if (has_branch_)
      detail::fail(name, "it already has a branch to add; give it to a norm or a residual first");
    detail::check_shape(name, "the branch", branch, skip_.shape());
    branch_ = branch, has_branch_ = true;
    return *this;
  }

  // By reference, because computing the branch may give this very stream to a norm.
  friend residual_stream operator+(const residual_stream& x, const array& branch) {
    residual_stream sum = x;
    return sum += branch;
  }

  /// Its value is `skip()`, plus `branch()` if it has one.
  const array& skip() const { return skip_; }
  const array& branch() const { return branch_; }
  bool has_branch() const { return has_branch_; }

 private:
  array skip_;
  array branch_;
  bool has_branch_ = false;
};

}  // namespace lowprec::nn
