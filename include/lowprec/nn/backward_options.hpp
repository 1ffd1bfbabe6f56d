// What a layer's backward pass does with each gradient.
#pragma once

#include "lowprec/ops/gradient.hpp"

namespace lowprec::nn {

using detail::gradient_target;
using detail::write;

struct backward_options {
  write input = write::overwrite;
  write weight = write::overwrite;
  write bias = write::overwrite;
};

}  // namespace lowprec::nn
