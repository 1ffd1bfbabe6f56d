// Chooses the instruction set, once, at run time.
#pragma once

#include <algorithm>
#include <cstdlib>
#include <iterator>
#include <string_view>

#include "lowprec/core/error.hpp"
#include "lowprec/cpu/isa/avx2.hpp"
#include "lowprec/cpu/isa/avx512.hpp"
#include "lowprec/cpu/isa/neon.hpp"
#include "lowprec/cpu/isa/portable.hpp"

namespace lowprec {
namespace detail::cpu {

// Each x86 level has all that those before it have.
enum class isa_level { portable, avx2, avx512, avx512_vnni, avx512_bf16, neon };

inline constexpr std::string_view isa_names[] = {"portable",    "avx2",        "avx512",
                                                 "avx512_vnni", "avx512_bf16", "neon"};

constexpr std::string_view name_of(isa_level level) { return isa_names[static_cast<int>(level)]; }

inline isa_level supported_level() {
#if defined(LOWPREC_DETAIL_X86)
  __builtin_cpu_init();  // in case we run in a static constructor
  // Every CPU with these two has F16C, which Clang 14 cannot ask for.
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return isa_level::portable;
  if (!__builtin_cpu_supports("avx512f") || !__builtin_cpu_supports("avx512bw") ||
      !__builtin_cpu_supports("avx512dq") || !__builtin_cpu_supports("avx512vl")) {
    return isa_level::avx2;
  }
  if (!__builtin_cpu_supports("avx512vnni")) return isa_level::avx512;
  return __builtin_cpu_supports("avx512bf16") ? isa_level::avx512_bf16 : isa_level::avx512_vnni;
#else
  return isa_level::portable;
#endif
}

inline isa_level allowed_level() {
  const char* cap = std::getenv("LOWPREC_ISA");  // NOLINT(concurrency-mt-unsafe)
  if (cap == nullptr || *cap == '\0') return isa_level::avx512_bf16;
  for (int level = 0; level <= static_cast<int>(isa_level::avx512_bf16); ++level) {
    if (isa_names[level] == cap) return static_cast<isa_level>(level);
  }
  fail("LOWPREC_ISA", "'", cap,
       "' is not one of portable, avx2, avx512, avx512_vnni and avx512_bf16");
}

// Whether the program has kernels for the registers that `level` introduces.
constexpr bool is_compiled([[maybe_unused]] isa_level level) {
#if defined(LOWPREC_ONLY_ISA) && defined(LOWPREC_DETAIL_X86)
  static_assert(isa_level::LOWPREC_ONLY_ISA <= isa_level::avx512,
                "lowprec: LOWPREC_ONLY_ISA is portable, avx2 or avx512");
  return level == isa_level::LOWPREC_ONLY_ISA;
#else
  return true;
#endif
}

inline isa_level choose_level() {
  const isa_level best = std::min(supported_level(), allowed_level());
#if defined(LOWPREC_DETAIL_NEON)
  if (best == isa_level::portable) return isa_level::neon;
#endif
  if (best >= isa_level::avx512 && is_compiled(isa_level::avx512)) return best;
  if (best >= isa_level::avx2 && is_compiled(isa_level::avx2)) return isa_level::avx2;
  if (is_compiled(isa_level::portable)) return isa_level::portable;
  fail("LOWPREC_ONLY_ISA", "this program has no kernels for ", name_of(best),
       ", which is all that the CPU and LOWPREC_ISA allow");
}

struct native_units;

struct native_dispatch {
  using units = native_units;

  static isa_level level() {
    static const isa_level chosen = choose_level();
    return chosen;
  }

  // Calls `f` with a value of the instruction set's type.
  template <class F>
  static void visit([[maybe_unused]] const F& f) {
    [[maybe_unused]] const isa_level active = level();
#if defined(LOWPREC_DETAIL_X86)
    if constexpr (is_compiled(isa_level::avx512)) {
      if (active >= isa_level::avx512) return f(avx512{});
    }
    if constexpr (is_compiled(isa_level::avx2)) {
      if (active == isa_level::avx2) return f(avx2{});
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

/// The instruction set that CPU kernels use. On 64-bit Arm it is "neon". Elsewhere it is
/// "portable", "avx2", "avx512", "avx512_vnni" or "avx512_bf16": the best that the CPU has, or at
/// most the one named by the environment variable LOWPREC_ISA.
inline std::string_view instruction_set() {
  return detail::cpu::name_of(detail::cpu::native_dispatch::level());
}

}  // namespace lowprec
