// lowprec with Eigen 3.4 or later: our types as its scalars, and its matrices as views.
#pragma once

#include "lowprec/interop/eigen.hpp"
#include "lowprec/numbers.hpp"
