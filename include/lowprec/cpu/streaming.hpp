// Writes an array that is too long for any cache. An ordinary store first reads the line that it is
// about to replace, which is a quarter of a conversion's traffic.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>

#include "lowprec/core/integer.hpp"
#include "lowprec/core/unroll.hpp"
#include "lowprec/cpu/isa/x86.hpp"

namespace lowprec::detail::cpu {

inline constexpr index_t line_bytes = 64;

// Both pointers are aligned to a cache line.
template <std::size_t Bytes>
LOWPREC_INLINE inline void stream_lines(void* target, const void* source) {
#if defined(LOWPREC_DETAIL_X86)
  unroll<Bytes / sizeof(__m128i)>([&](int i) LOWPREC_INLINE {
    _mm_stream_si128(static_cast<__m128i*>(target) + i, static_cast<const __m128i*>(source)[i]);
  });
#else
  std::memcpy(target, source, Bytes);
#endif
}

// Has `fill(first, count, place)` make elements `begin` to `end - 1` of `output`. If it `streams`,
// pieces are taken from several places in turn, because each stream has its own prefetcher.
template <index_t Lines, index_t Places = 8, class T, class Fill>
LOWPREC_INLINE inline void write_in_pieces(T* output, index_t begin, index_t end, bool streams,
                                           const Fill& fill) {
  constexpr index_t piece = Lines * line_bytes;  // elements, so at least `Lines` of any type
  const auto address = static_cast<index_t>(reinterpret_cast<std::intptr_t>(output + begin));
  const index_t origin = begin - address % line_bytes / index_t{sizeof(T)};
  const index_t turns = ceil_div(end - origin, Places * piece);

  alignas(line_bytes) T room[piece];
  // With one call of `fill`, so that it is compiled once.
  for (index_t n = 0; n < (streams ? turns * Places : 1); ++n) {
    const index_t start = origin + (n % Places * turns + n / Places) * piece;
    const index_t first = larger(start, begin);
    const index_t last = streams ? smaller(start + piece, end) : end;
    const bool is_whole = streams && last - first == piece;
    if (first < last) fill(first, last - first, is_whole ? room : output + first);
    if (is_whole) stream_lines<sizeof room>(output + first, room);
  }
#if defined(LOWPREC_DETAIL_X86)
  // Streaming stores are not ordered with later ones, such as the one that signals another thread.
  if (streams) _mm_sfence();
#endif
}

}  // namespace lowprec::detail::cpu
