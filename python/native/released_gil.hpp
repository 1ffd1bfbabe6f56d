// Lets other Python threads run during a kernel.
#pragma once

#include <Python.h>
#include <unistd.h>

namespace lowprec::python {

// As `nb::gil_scoped_release`, which aborts the process if a daemon thread comes back during its
// exit: before 3.14, Python ends such a thread by unwinding its stack. This parks it instead.
class released_gil {
 public:
  released_gil() = default;
  released_gil(const released_gil&) = delete;
  released_gil& operator=(const released_gil&) = delete;

  ~released_gil() {
    try {
      PyEval_RestoreThread(state_);
    } catch (...) {
      while (true) pause();
    }
  }

 private:
  PyThreadState* state_ = PyEval_SaveThread();
};

}  // namespace lowprec::python
