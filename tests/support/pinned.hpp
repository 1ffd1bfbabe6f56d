// Executors that always use one instruction set, so that a test can compare sets in one process.
#pragma once

#include "lowprec/ops.hpp"

namespace test {

template <class Isa>
struct pinned : lowprec::parallel {};

template <class Isa>
struct pinned_dispatch {
  template <class F>
  static void visit(const F& f) {
    f(Isa{});
  }
  static bool allows_pairs() { return true; }
  static bool allows_int16() { return true; }
};

}  // namespace test

template <class Isa>
struct lowprec::detail::backend<test::pinned<Isa>>
    : cpu::primitives<test::pinned<Isa>, test::pinned_dispatch<Isa>> {};

namespace test {

// f(exec) for each instruction set that this CPU has.
template <class F>
void for_each_instruction_set(const F& f) {
  namespace cpu = lowprec::detail::cpu;
  f(pinned<cpu::portable>{});
#if defined(LOWPREC_DETAIL_X86)
  if (cpu::supported_level() >= cpu::isa_level::avx2) f(pinned<cpu::avx2>{});
  if (cpu::supported_level() >= cpu::isa_level::avx512) f(pinned<cpu::avx512>{});
#endif
}

}  // namespace test
