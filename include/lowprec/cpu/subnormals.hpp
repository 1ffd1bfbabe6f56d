// Keeps subnormal numbers from slowing arithmetic down, which on x86 they can a hundredfold.
#pragma once

#include "lowprec/cpu/isa/x86.hpp"

namespace lowprec::detail::cpu {

// While one lives, what lies below fp32's normal range counts as zero. Compilers move arithmetic
// across a change of mode, so put it around a call that cannot be inlined.
class flushed_subnormals {
 public:
  flushed_subnormals(const flushed_subnormals&) = delete;
  flushed_subnormals& operator=(const flushed_subnormals&) = delete;

#if defined(LOWPREC_DETAIL_X86)
  explicit flushed_subnormals(bool is_wanted) {
    if (!is_wanted) return;
    before_ = _mm_getcsr();
    changes_ = (before_ & flush_bits) != flush_bits;
    if (changes_) _mm_setcsr(before_ | flush_bits);
  }
  ~flushed_subnormals() {
    if (changes_) _mm_setcsr(before_);
  }

 private:
  static constexpr unsigned flush_bits = _MM_FLUSH_ZERO_ON | _MM_DENORMALS_ZERO_ON;
  unsigned before_ = 0;
  bool changes_ = false;
#else
  explicit flushed_subnormals(bool /*is_wanted*/) {}
#endif
};

}  // namespace lowprec::detail::cpu
