// The rank that a thread trains as. A dropout layer need not know any optimizer, so this is how it
// comes to draw other noise on each rank.
#pragma once

#include <algorithm>
#include <atomic>
#include <list>
#include <mutex>
#include <thread>

#include "lowprec/core/integer.hpp"

namespace lowprec::detail {

// A distributed optimizer holds one.
class rank_claim {
 public:
  explicit rank_claim(index_t rank) {
    const std::lock_guard lock(all().mutex);
    own_ = all().claims.insert(all().claims.begin(), {std::this_thread::get_id(), rank});
    was_ever_claimed = true;
  }
  rank_claim(const rank_claim&) = delete;
  rank_claim& operator=(const rank_claim&) = delete;
  ~rank_claim() {
    const std::lock_guard lock(all().mutex);
    all().claims.erase(own_);
  }

  // Ranks may be threads, so this thread's latest claim comes first, and then the process's.
  static index_t own_rank() {
    if (!was_ever_claimed) return 0;  // Every layer asks, so most programs should take no lock.
    const std::lock_guard lock(all().mutex);
    const std::list<claim>& claims = all().claims;
    const auto own = std::find_if(claims.begin(), claims.end(), [](const claim& each) {
      return each.thread == std::this_thread::get_id();
    });
    if (own != claims.end()) return own->rank;
    return claims.empty() ? 0 : claims.front().rank;
  }

 private:
  struct claim {
    std::thread::id thread;
    index_t rank;
  };
  struct registry {
    std::mutex mutex;
    std::list<claim> claims;
  };

  // Never destroyed, because an optimizer with static storage may outlive any other object.
  static registry& all() {
    static auto* const only = new registry;
    return *only;
  }

  static inline std::atomic<bool> was_ever_claimed = false;
  std::list<claim>::iterator own_;
};

}  // namespace lowprec::detail
