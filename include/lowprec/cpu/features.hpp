// What this CPU, and its operating system, can run.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>

#include "lowprec/cpu/isa/amx.hpp"
#include "lowprec/cpu/isa/avx2.hpp"
#include "lowprec/cpu/isa/neon.hpp"
#include "lowprec/cpu/isa/x86_wide.hpp"

#if defined(LOWPREC_DETAIL_NEON) && defined(__APPLE__)
#include <sys/sysctl.h>
#elif defined(LOWPREC_DETAIL_NEON) && defined(__linux__)
#include <sys/auxv.h>
#endif

namespace lowprec::detail::cpu {

// Each level includes the earlier ones of its architecture. The exception is `avx2_vnni`, which the
// first CPUs with AVX-512 lack.
enum class isa_level {
  portable,
  avx2,
  avx2_vnni,
  avx512,
  avx512_vnni,
  avx512_bf16,
  amx,
  neon,
  neon_dot,
  neon_mmla
};

inline constexpr std::string_view isa_names[] = {
    "portable",    "avx2", "avx2_vnni", "avx512",   "avx512_vnni",
    "avx512_bf16", "amx",  "neon",      "neon_dot", "neon_mmla"};

constexpr std::string_view name_of(isa_level level) { return isa_names[static_cast<int>(level)]; }

// The level that introduced the registers of this one. Only products differ between the two.
constexpr isa_level base_of(isa_level level) {
  for (const isa_level base : {isa_level::neon, isa_level::avx512, isa_level::avx2}) {
    if (level >= base) return base;
  }
  return isa_level::portable;
}

// The vendors on whose CPUs some unit has another cost.
enum class vendor { other, intel, apple };

inline vendor own_vendor() {
#if defined(LOWPREC_DETAIL_X86)
  __builtin_cpu_init();
  return __builtin_cpu_is("intel") ? vendor::intel : vendor::other;
#elif defined(LOWPREC_DETAIL_NEON) && defined(__APPLE__)
  return vendor::apple;
#else
  return vendor::other;
#endif
}

#if defined(LOWPREC_DETAIL_X86)

// GCC 12 and Clang 14 cannot ask for all of these by name.
struct cpuid_leaf {
  unsigned eax;
  unsigned ebx;
  unsigned ecx;
  unsigned edx;

  static cpuid_leaf read(unsigned leaf, unsigned subleaf) {
    cpuid_leaf found{};
    asm volatile("cpuid"
                 : "=a"(found.eax), "=b"(found.ebx), "=c"(found.ecx), "=d"(found.edx)
                 : "a"(leaf), "c"(subleaf));
    return found;
  }
};

inline bool has_avx_vnni() {
  return cpuid_leaf::read(7, 0).eax >= 1 && (cpuid_leaf::read(7, 1).eax & 1U << 4U) != 0;
}

#if defined(__linux__)
inline bool arch_prctl_succeeds(long request, long argument) {
  long result = 158;
  asm volatile("syscall" : "+a"(result) : "D"(request), "S"(argument) : "rcx", "r11", "memory");
  return result == 0;
}
#else
inline bool arch_prctl_succeeds(long /*request*/, long /*argument*/) { return false; }
#endif

inline constexpr unsigned xfeature_tile_data = 18;

// Whether the CPU has tiles and Linux knows them. The question changes nothing in the process.
inline bool has_tiles() {
  constexpr unsigned bf16_tile_and_int8 = 1U << 22U | 1U << 24U | 1U << 25U;
  constexpr long arch_get_xcomp_supp = 0x1021;
  std::uint64_t features = 0;
  return (cpuid_leaf::read(7, 0).edx & bf16_tile_and_int8) == bf16_tile_and_int8 &&
         arch_prctl_succeeds(arch_get_xcomp_supp, reinterpret_cast<std::intptr_t>(&features)) &&
         (features >> xfeature_tile_data & 1U) != 0;
}

// Linux kills a process that uses tiles without having asked. The permission holds for all its
// threads, and from then on `sigaltstack` refuses stacks that have no room for the tiles.
LOWPREC_DETAIL_SETUP inline bool request_tiles() {
  constexpr long arch_req_xcomp_perm = 0x1023;
  return arch_prctl_succeeds(arch_req_xcomp_perm, xfeature_tile_data) &&
         multiplies_tiles_correctly<amx_tiles>();
}

LOWPREC_DETAIL_SETUP inline bool supports(isa_level level) {
  __builtin_cpu_init();  // in case we run in a static constructor
  // Every CPU with these two has F16C.
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  const bool avx512 = avx2 && __builtin_cpu_supports("avx512f") &&
                      __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
                      __builtin_cpu_supports("avx512vl");
  const bool vnni = avx512 && __builtin_cpu_supports("avx512vnni");
  const bool bf16 = vnni && __builtin_cpu_supports("avx512bf16");
  switch (level) {
    case isa_level::portable: return true;
    case isa_level::avx2: return avx2;
    case isa_level::avx2_vnni: return avx2 && has_avx_vnni();
    case isa_level::avx512: return avx512;
    case isa_level::avx512_vnni: return vnni;
    case isa_level::avx512_bf16: return bf16;
    case isa_level::amx: return bf16 && has_tiles();
    default: return false;
  }
}

#elif defined(LOWPREC_DETAIL_NEON)

LOWPREC_DETAIL_SETUP inline bool supports(isa_level level) {
#if defined(__APPLE__)
  const auto has = [](const char* name) {
    int value = 0;
    std::size_t size = sizeof value;
    return sysctlbyname(name, &value, &size, nullptr, 0) == 0 && value != 0;
  };
  const bool dot = has("hw.optional.arm.FEAT_DotProd");
  const bool mmla = has("hw.optional.arm.FEAT_I8MM") && has("hw.optional.arm.FEAT_BF16");
#elif defined(__linux__)
  // Older C libraries lack the names: HWCAP_ASIMDDP, and HWCAP2_I8MM with HWCAP2_BF16.
  const bool dot = (getauxval(AT_HWCAP) >> 20U & 1U) == 1;
  const bool mmla = (getauxval(AT_HWCAP2) >> 13U & 3U) == 3;
#else
  const bool dot = false;
  const bool mmla = false;
#endif
  return level == isa_level::portable || level == isa_level::neon ||
         (level == isa_level::neon_dot && dot) || (level == isa_level::neon_mmla && dot && mmla);
}

#else

inline bool supports(isa_level level) { return level == isa_level::portable; }

#endif

#if !defined(LOWPREC_DETAIL_X86)
inline bool request_tiles() { return false; }
#endif

}  // namespace lowprec::detail::cpu
