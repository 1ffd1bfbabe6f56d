// All of lowprec for CUDA, with the transport lp::nccl. It needs NCCL 2.7 or later.
#pragma once

#include "lowprec/cuda.cuh"
#include "lowprec/interop/nccl.cuh"
