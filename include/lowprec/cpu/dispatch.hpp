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

enum class isa_level { portable, avx2, avx512, avx512_vnni, avx512_bf16 };
inline constexpr std::string_view isa_names[] = {"portable", "avx2", "avx512", "avx512_vnni",
                                                 "avx512_bf16"};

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
  const auto* found = std::find(std::begin(isa_names), std::end(isa_names), cap);
  if (found == std::end(isa_names)) {
    fail("LOWPREC_ISA", "'", cap,
         "' is not one of portable, avx2, avx512, avx512_vnni and avx512_bf16");
  }
  return static_cast<isa_level>(found - std::begin(isa_names));
}

inline isa_level active_level() {
  static const isa_level level = std::min(supported_level(), allowed_level());
  return level;
}

struct native_dispatch {
  // Calls `f` with a value of the instruction set's type.
  template <class F>
  static void visit([[maybe_unused]] const F& f) {
    [[maybe_unused]] const isa_level level = active_level();
#if defined(LOWPREC_DETAIL_X86)
    if (level >= isa_level::avx512) return f(avx512{});
    if (level == isa_level::avx2) return f(avx2{});
#endif
#if defined(LOWPREC_DETAIL_NEON)
    f(neon{});
#elif !defined(__CUDA_ARCH__)  // or the device pass would compile every CPU kernel
    f(portable{});
#endif
  }

  // Whether the instruction set's `pair_unit` and `int16_unit`, if it has them, may be used.
  static bool allows_pairs() { return active_level() == isa_level::avx512_bf16; }
  // Without VNNI, AVX-512 takes two instructions for two products in int16, as it does in floats.
  static bool allows_int16() { return active_level() != isa_level::avx512; }
};

}  // namespace detail::cpu

/// The instruction set that CPU kernels use. On 64-bit Arm it is "neon". Elsewhere it is
/// "portable", "avx2", "avx512", "avx512_vnni" or "avx512_bf16": the best that the CPU has, or at
/// most the one named by the environment variable LOWPREC_ISA.
inline std::string_view instruction_set() {
#if defined(LOWPREC_DETAIL_NEON)
  return "neon";
#else
  return detail::cpu::isa_names[static_cast<int>(detail::cpu::active_level())];
#endif
}

}  // namespace lowprec
