// All of lowprec for the CPU, with the transport lp::mpi. It needs an MPI library.
#pragma once

#include "lowprec/core/hide_macros.hpp"

#include "lowprec/interop/mpi.hpp"
#include "lowprec/lowprec.hpp"

#include "lowprec/core/restore_macros.hpp"
