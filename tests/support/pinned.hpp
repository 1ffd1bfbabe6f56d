// Executors that always use one instruction set, so that a test can compare sets in one process.
#pragma once

#include <atomic>

#include "lowprec/ops.hpp"

namespace test {

template <class Isa, class Units = lowprec::detail::cpu::native_units>
struct pinned : lowprec::parallel {};

// Stands in for Linux, which is asked for AMX's tiles.
struct tile_system {
  static inline std::atomic<int> requests = 0;
  static inline bool grants = true;
};

template <class Isa, class Units>
struct pinned_dispatch {
  using units = Units;

  template <class F>
  static void visit(const F& f) {
    f(Isa{});
  }
  // Products take a table of their own, whose units are all at this level.
  static constexpr auto level() {
    if constexpr (requires { Units::level; }) {
      return Units::level;
    } else {
      return lowprec::detail::cpu::isa_level::portable;
    }
  }

  static bool obtain_tiles() { return ++tile_system::requests, tile_system::grants; }
};

}  // namespace test

template <class Isa, class Units>
struct lowprec::detail::backend<test::pinned<Isa, Units>>
    : cpu::primitives<test::pinned<Isa, Units>, test::pinned_dispatch<Isa, Units>> {};

namespace test {

// f(exec) for each instruction set that this CPU has.
template <class F>
void for_each_instruction_set(const F& f) {
  namespace cpu = lowprec::detail::cpu;
  f(pinned<cpu::portable>{});
#if defined(LOWPREC_DETAIL_X86)
  if (cpu::supports(cpu::isa_level::avx2)) f(pinned<cpu::avx2>{});
  if (cpu::supports(cpu::isa_level::avx512)) f(pinned<cpu::avx512>{});
#endif
}

}  // namespace test
