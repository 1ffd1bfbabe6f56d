// All of lowprec, with `save` and `load`. It needs nlohmann/json and a POSIX system.
#pragma once

#include "lowprec/core/hide_macros.hpp"

#include "lowprec/interop/checkpoint.hpp"
#include "lowprec/lowprec.hpp"

#include "lowprec/core/restore_macros.hpp"
