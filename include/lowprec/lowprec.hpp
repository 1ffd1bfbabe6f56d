// All of lowprec for the CPU. It needs only the standard library.
#pragma once

#include "lowprec/nn/conv2d.hpp"
#include "lowprec/nn/cross_entropy.hpp"
#include "lowprec/nn/dropout.hpp"
#include "lowprec/nn/linear.hpp"
#include "lowprec/nn/max_pool2d.hpp"
#include "lowprec/nn/relu.hpp"
#include "lowprec/numbers.hpp"
#include "lowprec/ops.hpp"
#include "lowprec/std_format.hpp"
#include "lowprec/train/data_parallel.hpp"
#include "lowprec/train/diagnostics/page.hpp"
#include "lowprec/train/optimizer.hpp"
