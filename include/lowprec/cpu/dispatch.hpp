// Chooses the instruction set, once, at run time.
#pragma once

#include <atomic>
#include <cstdlib>
#include <string>
#include <string_view>

#include "lowprec/core/error.hpp"
#include "lowprec/cpu/features.hpp"

namespace lowprec {
namespace detail::cpu {

LOWPREC_DETAIL_SETUP inline isa_level allowed_level() {
  const char* cap = std::getenv("LOWPREC_ISA");  // NOLINT(concurrency-mt-unsafe)
  if (cap == nullptr || *cap == '\0') return isa_level::neon_mmla;
  std::string names;
  for (const std::string_view& name : isa_names) {
    if (name == cap) return static_cast<isa_level>(&name - isa_names);
    names.append(names.empty() ? "" : ", ").append(name);
  }
  fail("LOWPREC_ISA", "'", cap, "' is not one of ", names);
}

// Whether the program has kernels for a base level.
constexpr bool is_compiled([[maybe_unused]] isa_level level) {
#if defined(LOWPREC_ONLY_ISA) && defined(LOWPREC_DETAIL_X86)
  constexpr isa_level only = isa_level::LOWPREC_ONLY_ISA;
  static_assert(only == base_of(only) && only <= isa_level::avx512,
                "lowprec: LOWPREC_ONLY_ISA is portable, avx2 or avx512");
  return level == only;
#else
  return true;
#endif
}

LOWPREC_DETAIL_SETUP inline isa_level choose_level() {
  for (int number = static_cast<int>(allowed_level()); number >= 0; --number) {
    const auto level = static_cast<isa_level>(number);
    if (!is_compiled(base_of(level)) || !supports(level)) continue;
    // On Arm the portable lanes are NEON's.
    return level == isa_level::portable && supports(isa_level::neon) ? isa_level::neon : level;
  }
  fail("LOWPREC_ONLY_ISA", "this program has no kernels for what the CPU and LOWPREC_ISA allow");
}

struct native_units;

struct native_dispatch {
  using units = native_units;

  static isa_level level() {
    static const isa_level chosen = choose_level();
    return chosen;
  }

  // The first call asks the system. Only for a CPU whose level is `amx`.
  static bool obtain_tiles() {
    static const bool granted = [] {
      tiles_were_refused = !request_tiles();
      return !tiles_were_refused;
    }();
    return granted;
  }

  static inline std::atomic<bool> tiles_were_refused = false;

  // Calls `f` with a value of the instruction set's type.
  template <class F>
  static void visit([[maybe_unused]] const F& f) {
    [[maybe_unused]] const isa_level active = level();
#if defined(LOWPREC_DETAIL_X86)
    if constexpr (is_compiled(isa_level::avx512)) {
      if (active >= isa_level::avx512) return f(avx512{});
    }
    if constexpr (is_compiled(isa_level::avx2)) {
      if (base_of(active) == isa_level::avx2) return f(avx2{});
    }
#endif
#if defined(LOWPREC_DETAIL_NEON)
    f(neon{});
#elif !defined(__CUDA_ARCH__)  // or the device pass would compile every CPU kernel
    if constexpr (is_compiled(isa_level::portable)) f(portable{});
#endif
  }
};

}  // namespace detail::cpu

/// The instruction set that CPU kernels use: the best that the CPU has, or at most the one named by
/// the environment variable LOWPREC_ISA. docs/arrays.md lists the names.
inline std::string_view instruction_set() {
  using namespace detail::cpu;
  return name_of(native_dispatch::tiles_were_refused ? isa_level::avx512_bf16
                                                     : native_dispatch::level());
}

}  // namespace lowprec
