// The array operations, with views to and from DLPack tensors. It needs dlpack.h, 0.6 or later.
#pragma once

#include "lowprec/core/hide_macros.hpp"

#include "lowprec/interop/dlpack.hpp"
#include "lowprec/ops.hpp"

#include "lowprec/core/restore_macros.hpp"
