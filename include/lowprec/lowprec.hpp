// All of lowprec for the CPU. It needs only the standard library.
#pragma once

#include "lowprec/core/hide_macros.hpp"

#include "lowprec/nn/attention.hpp"
#include "lowprec/nn/avg_pool2d.hpp"
#include "lowprec/nn/batch_norm.hpp"
#include "lowprec/nn/conv2d.hpp"
#include "lowprec/nn/cross_entropy.hpp"
#include "lowprec/nn/dropout.hpp"
#include "lowprec/nn/embedding.hpp"
#include "lowprec/nn/gelu.hpp"
#include "lowprec/nn/layer_norm.hpp"
#include "lowprec/nn/linear.hpp"
#include "lowprec/nn/max_pool2d.hpp"
#include "lowprec/nn/mean_squared_error.hpp"
#include "lowprec/nn/relu.hpp"
#include "lowprec/nn/residual.hpp"
#include "lowprec/nn/softmax.hpp"
#include "lowprec/numbers.hpp"
#include "lowprec/ops.hpp"
#include "lowprec/std_format.hpp"
#include "lowprec/train/data_parallel.hpp"
#include "lowprec/train/diagnostics/page.hpp"
#include "lowprec/train/optimizer.hpp"

#include "lowprec/core/restore_macros.hpp"
