// All of lowprec, for libtorch's tensors. Compiled by nvcc, it also serves those on a GPU.
#pragma once

#include "lowprec/core/hide_macros.hpp"

#include "lowprec/interop/libtorch/linear.hpp"
#include "lowprec/interop/libtorch/optimizer.hpp"
#include "lowprec/lowprec.hpp"

#if defined(__CUDACC__)
#include "lowprec/cuda.cuh"
#endif

#include "lowprec/core/restore_macros.hpp"
