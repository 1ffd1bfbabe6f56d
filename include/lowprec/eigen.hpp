// lowprec with Eigen 3.4 or later: our types as its scalars, and its matrices as views.
#pragma once

#include "lowprec/core/hide_macros.hpp"

#include "lowprec/interop/eigen.hpp"
#include "lowprec/numbers.hpp"

#include "lowprec/core/restore_macros.hpp"
