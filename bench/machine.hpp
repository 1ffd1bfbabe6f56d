// The speed of memory, to which the table holds what does little arithmetic.
#pragma once

#include "suite.hpp"

namespace bench {

// A memcpy of so many bytes, which the threads share.
trial copying(int64_t bytes);

}  // namespace bench
