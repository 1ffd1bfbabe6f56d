// Decides when a worker thread does more harm than good.
#pragma once

#include "lowprec/core/integer.hpp"
#include "lowprec/core/scheduler.hpp"

namespace lowprec::detail {

// A worker that is preempted in the middle of a task stalls its whole team for a time slice of the
// scheduler, which may be as long as a hundred operations. So each worker sets the work that it has
// done against the stalls that it has caused, and rests when they outweigh it.
class worker_account {
  using nanoseconds = scheduler::nanoseconds;

 public:
  // Books an operation in which the worker computed for `worked`, and kept `others` threads waiting
  // for `stalled`. Returns how long it should now rest.
  nanoseconds settle(nanoseconds worked, nanoseconds stalled, int others) {
    const nanoseconds balance = credit_ + worked - smaller(stalled, longest_stall) * others;
    credit_ = smaller(larger(balance, 0), max_credit);
    return larger(-balance, 0) * rest_per_loss;
  }

 private:
  // It covers the odd stall of an idle machine, and is soon spent on one that has become busy.
  static constexpr nanoseconds max_credit = 30 * scheduler::millisecond;
  // A longer one comes from a debugger or a suspended process, not from the scheduler.
  static constexpr nanoseconds longest_stall = 30 * scheduler::millisecond;
  // Trying again then costs the team a few percent of its time.
  static constexpr int rest_per_loss = 32;

  nanoseconds credit_ = max_credit / 4;
};

}  // namespace lowprec::detail
