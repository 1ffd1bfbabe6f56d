// What a layer's backward pass does with each gradient.
#pragma once

#include <cstddef>

#include "lowprec/ops/gradient.hpp"

namespace lowprec {
namespace nn {

using detail::gradient_target;
using detail::write;

struct backward_options {
  write input = write::overwrite;
  write weight = write::overwrite;
  write bias = write::overwrite;
};

}  // namespace nn

namespace detail {

// A layer's gradient as a backward function takes it.
template <class T, std::size_t Rank>
gradient_view<T, Rank> gradient_for(const array_view<T, Rank>& memory, write mode) {
  if (mode == write::skip) return {};
  return {memory, mode == write::add};
}

}  // namespace detail
}  // namespace lowprec
