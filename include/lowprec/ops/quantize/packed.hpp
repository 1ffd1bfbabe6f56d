// Arrays of 4- and 6-bit numbers that are packed without padding.
#pragma once

#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "lowprec/core/view.hpp"
#include "lowprec/number/lane_io.hpp"

namespace lowprec {
namespace detail {

template <class T>
inline constexpr int bits_of = codes<format_of<T>>::total_bits;

// A proxy for a `T*`. The first element has the lowest bits of the first byte.
template <class T>
struct packed_pointer {
  static_assert(bits_of<T> == 4 || bits_of<T> == 6, "lowprec: only 4- and 6-bit types are packed");
  using value_type = std::remove_const_t<T>;
  using byte = std::conditional_t<std::is_const_v<T>, const std::uint8_t, std::uint8_t>;
  // So many elements fill whole bytes.
  static constexpr int group = bits_of<T> == 4 ? 2 : 4;

  byte* bytes;
  index_t index = 0;

  LOWPREC_HOST_DEVICE packed_pointer operator+(index_t offset) const {
    return {bytes, index + offset};
  }
};

template <class T>
LOWPREC_LANEWISE auto* address_of(packed_pointer<T> element) {
  return element.bytes + (element.index * bits_of<T> >> 3);
}
template <class T>
LOWPREC_LANEWISE T* address_of(T* element) {
  return element;
}

// A table from code to value, for the host.
template <class T>
inline constexpr auto every_value = [] {
  std::array<float, 1U << bits_of<T>> values{};
  for (std::uint32_t code = 0; code < values.size(); ++code) values[code] = from_code<T>(code);
  return values;
}();

// A whole register from the start of a group. Each word goes to the lanes whose bits it holds.
template <class Isa, class T>
LOWPREC_LANEWISE typename Isa::f32 unpack_register(const std::uint8_t* first) {
  static_assert(std::endian::native == std::endian::little);
  using bits = typename Isa::u32;
  constexpr std::uint32_t width = bits_of<T>;
  constexpr std::uint32_t per_word = width == 4 && Isa::width >= 8 ? 8 : 4;
  constexpr std::uint32_t word_bytes = per_word * width / 8;
  bits words = 0U;
  for (std::uint32_t i = 0; i < Isa::width / per_word; ++i) {
    std::uint32_t word = 0;
    __builtin_memcpy(&word, first + i * word_bytes, word_bytes);
    words = lane::select(bits::iota() >= i * per_word, bits(word), words);
  }
  const bits codes = words >> ((bits::iota() & (per_word - 1)) * width);
  return decode<format_of<T>>(codes);
}

template <class Isa, class T>
LOWPREC_LANEWISE typename Isa::f32 load_lanes(packed_pointer<T> source, int count = Isa::width) {
  constexpr int width = bits_of<T>;
  if (count == Isa::width && source.index % source.group == 0) {
    if constexpr (width == 4 && requires { &Isa::load_nibbles; }) {
      return Isa::load_nibbles(address_of(source), every_value<std::remove_const_t<T>>.data());
    } else {
      return unpack_register<Isa, T>(address_of(source));
    }
  }
  const auto element = [&](int i) LOWPREC_INLINE {
    const index_t bit = (source.index + i) * width;
    const unsigned two_bytes = source.bytes[bit / 8] + source.bytes[(bit + width - 1) / 8] * 256U;
    return from_code<std::remove_const_t<T>>((two_bytes >> (bit % 8)) % (1U << width));
  };
  return lane_array<Isa, std::remove_const_t<T>>::of(count, element).widened();
}

// `target` is at the start of a group. The rest of a last byte becomes zero.
template <class Isa, class T, class Lanes, class Drawn, class Overflow>
LOWPREC_LANEWISE void store_lanes(packed_pointer<T> target, const Lanes& values, int count,
                                  const Drawn& rounding, Overflow overflow) {
  constexpr int width = bits_of<T>;
  const auto rounded = [&]() LOWPREC_INLINE {
    // Doubles come straight from a load, which has left zeros after them.
    if constexpr (doubles_of<Lanes, Isa>) {
      return lane_array<Isa, T>::rounded(values, rounding, overflow);
    } else {
      return lane_array<Isa, T>::rounded(only_first<Isa>(count, values), rounding, overflow);
    }
  }();
  std::uint8_t* const first = address_of(target);
  if constexpr (width == 4 && Isa::width == 8 && requires { &Isa::store_word; }) {
    if (count == Isa::width) {
      std::uint32_t word = 0;
      for (int i = 0; i < Isa::width; ++i) word |= std::uint32_t{rounded.lane[i].bits()} << (4 * i);
      return Isa::store_word(first, word);
    }
  }
  for (int i = 0; i < Isa::width; i += 4) {
    std::uint32_t word = 0;
    for (int j = 0; j < 4; ++j) word |= std::uint32_t{rounded.lane[i + j].bits()} << (j * width);
    for (int byte = 0; byte < width / 2; ++byte) {
      if (i * width + 8 * byte < count * width)
        first[i * width / 8 + byte] = static_cast<std::uint8_t>(word >> (8 * byte));
    }
  }
}

}  // namespace detail

/// The bytes that `count` packed elements take.
template <class T>
constexpr std::size_t packed_bytes(extent count) {
  if (count < 0) detail::fail("packed_bytes", "the count must be at least 0, not ", count);
  return static_cast<std::size_t>(count / 8 * detail::bits_of<T> +
                                  detail::ceil_div(count % 8 * detail::bits_of<T>, 8));
}

/// A row-major array of packed elements. Made by `packed`.
template <class T, std::size_t Rank>
class packed_view {
  using pointer = detail::packed_pointer<T>;

 public:
  using element_type = T;
  using value_type = std::remove_const_t<T>;
  static constexpr std::size_t rank = Rank;

  packed_view(const array_view<typename pointer::byte, 1>& memory, const index_t (&shape)[Rank])
      : shape_(memory.data(), shape) {
    if (Rank > 1 && shape[Rank - 1] % pointer::group != 0) {
      detail::fail("packed", "rows must fill whole bytes, so the last extent of ",
                   detail::list_text(shape), " must be a multiple of ", pointer::group);
    }
    if (!memory.is_contiguous() || memory.size() != bytes().size()) {
      detail::fail("packed", "shape ", detail::list_text(shape), " needs ", bytes().size(),
                   " contiguous bytes, not ", memory.size(), " with stride ", memory.stride(0));
    }
  }

  /// A view of `T` is also one of `const T`.
  template <class Mutable, class = std::enable_if_t<std::is_same_v<const Mutable, T>>>
  packed_view(const packed_view<Mutable, Rank>& other)
      : packed_view(other.bytes(), other.shape()) {}

  pointer data() const { return {shape_.data()}; }
  const auto& shape() const { return shape_.shape(); }
  index_t extent(std::size_t axis) const { return shape_.extent(axis); }
  index_t size() const { return shape_.size(); }
  static constexpr bool is_contiguous() { return true; }
  array_view<typename pointer::byte, 1> bytes() const {
    return view(shape_.data(), packed_bytes<T>(size()));
  }

 private:
  array_view<typename pointer::byte, Rank> shape_;  // as if each element had a byte
};

/// Sees a view of `packed_bytes<T>(size)` bytes as an array: `packed<float4_e2m1fn>(view(bytes),
/// rows, columns)`.
template <class T, class Byte, detail::extent_like... Extents>
auto packed(const array_view<Byte, 1>& bytes, extent first, Extents... rest) {
  static_assert(sizeof(Byte) == 1 && !element<Byte>,
                "lowprec: packed takes a view of bytes, such as std::uint8_t or std::byte");
  using stored = std::conditional_t<std::is_const_v<Byte>, const T, T>;
  using byte = typename detail::packed_pointer<stored>::byte;
  return packed_view<stored, 1 + sizeof...(Extents)>(
      {reinterpret_cast<byte*>(bytes.data()), bytes.shape(), bytes.strides()},
      {first, extent{rest}...});
}

namespace detail {

template <class T>
inline constexpr bool is_packed = false;
template <class T, std::size_t Rank>
inline constexpr bool is_packed<packed_view<T, Rank>> = true;

template <class T>
concept any_view = is_view<T> || is_packed<T>;

// The memory under a view, for the checks of overlap and reach.
template <any_view View>
auto memory_of(const View& array) {
  if constexpr (is_packed<View>) {
    return array.bytes();
  } else {
    return array;
  }
}

// The elements of a contiguous view, to be read.
template <any_view View>
auto const_data(const View& array) {
  using value = const typename View::value_type;
  if constexpr (is_packed<View>) {
    return packed_pointer<value>{array.data().bytes};
  } else {
    return static_cast<value*>(array.data());
  }
}

// The same for a view that need not be contiguous.
template <any_view View>
auto with_any_strides(const View& array) {
  if constexpr (is_packed<View>) {
    return const_data(array);
  } else {
    return array_view<const typename View::value_type, View::rank>(array);
  }
}

}  // namespace detail
}  // namespace lowprec
