// Knows whether this process lost threads in a fork. GCC's OpenMP would wait for them for ever.
#pragma once

#include <pthread.h>

#if __has_include(<sys/single_threaded.h>)
#include <sys/single_threaded.h>
#endif

namespace lowprec::detail {

// Written only in a child that has one thread.
inline bool lost_threads_in_fork = false;

inline void note_fork() {
#if __has_include(<sys/single_threaded.h>)
  if (__libc_single_threaded != 0) return;  // the parent never had a second thread
#endif
  lost_threads_in_fork = true;
}

// At start-up, because the threads may be those of the program's own parallel regions.
inline const int fork_handler = pthread_atfork(nullptr, nullptr, note_fork);

}  // namespace lowprec::detail
