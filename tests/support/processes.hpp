// Work in a child process, which may crash or hang.
#pragma once

#include <sys/wait.h>
#include <unistd.h>

#include <cstdlib>

namespace test {

// Whether `f` returns true in a fork of this process. One that hangs is ended after a minute.
template <class F>
bool succeeds_in_child(const F& f) {
  const pid_t child = fork();
  if (child == 0) {
    alarm(60);
    // NOLINTNEXTLINE(bugprone-exception-escape): which ends the child, as it should
    _exit([&]() noexcept { return f(); }() ? EXIT_SUCCESS : EXIT_FAILURE);
  }
  int status = -1;
  waitpid(child, &status, 0);
  return status == 0;
}

}  // namespace test
