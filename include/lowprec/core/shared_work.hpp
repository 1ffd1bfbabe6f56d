// Knows whether this thread is one of several that share an operation.
#pragma once

namespace lowprec::detail {

// It only detects misuse, and decides no result.
inline thread_local bool is_in_shared_work = false;

}  // namespace lowprec::detail
