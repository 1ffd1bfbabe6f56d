// All of lowprec, with the executor lp::gpu. Compile with nvcc.
#pragma once

#include "lowprec/core/hide_macros.hpp"

#include "lowprec/cuda/backend.cuh"
#include "lowprec/interop/cuda_types.cuh"
#include "lowprec/lowprec.hpp"

#include "lowprec/core/restore_macros.hpp"
