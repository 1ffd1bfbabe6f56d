// Views, executors and the array operations on the CPU, without the training layers.
#pragma once

#include "lowprec/core/hide_macros.hpp"

#include "lowprec/compiled/ops.hpp"
#include "lowprec/core/buffer.hpp"
#include "lowprec/core/error.hpp"
#include "lowprec/core/executor.hpp"
#include "lowprec/core/mdspan.hpp"
#include "lowprec/core/view.hpp"
#include "lowprec/cpu/backend.hpp"
#include "lowprec/cpu/plans.hpp"
#include "lowprec/numbers.hpp"
#include "lowprec/ops/attention.hpp"
#include "lowprec/ops/conv.hpp"
#include "lowprec/ops/elementwise.hpp"
#include "lowprec/ops/epilogue.hpp"
#include "lowprec/ops/fill.hpp"
#include "lowprec/ops/gemm.hpp"
#include "lowprec/ops/launch.hpp"
#include "lowprec/ops/norm.hpp"
#include "lowprec/ops/prepacked.hpp"
#include "lowprec/ops/prepared_gemm.hpp"
#include "lowprec/ops/quantize/block_matrix.hpp"
#include "lowprec/ops/quantize/quantize.hpp"
#include "lowprec/ops/quantize/quantize_blocks.hpp"

#include "lowprec/core/restore_macros.hpp"
