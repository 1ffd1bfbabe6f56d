// All of lowprec for CUDA, with the transport lp::nccl. It needs NCCL 2.7 or later.
#pragma once

#include "lowprec/core/hide_macros.hpp"

#include "lowprec/cuda.cuh"
#include "lowprec/interop/nccl.cuh"

#include "lowprec/core/restore_macros.hpp"
