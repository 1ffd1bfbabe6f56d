// One array of a checkpoint, with the ways to read and write it a piece at a time.
#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <functional>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

#include "lowprec/core/bit_packing.hpp"
#include "lowprec/core/buffer.hpp"
#include "lowprec/core/tracked.hpp"

namespace lowprec::detail {

// Enough of a number type for a file to name it.
struct number_kind {
  char family;  // 'f'loating, 'i'nteger, 'u'nsigned or 'b'oolean
  int bytes;
  int exponent_bits = 0;
  int mantissa_bits = 0;
  int bias = 0;
  int specials = 0;

  bool operator==(const number_kind&) const = default;

  // In a file. An entry's pieces have a byte for each fp4 or fp6.
  constexpr int bits() const {
    return exponent_bits > 0 && exponent_bits + mantissa_bits < 7
               ? 1 + exponent_bits + mantissa_bits
               : 8 * bytes;
  }
  constexpr index_t packed_bytes(index_t count) const {
    return count / 8 * bits() + ceil_div(count % 8 * bits(), 8);
  }
};

template <class T>
constexpr number_kind kind_of() {
  if constexpr (requires { typename T::format; }) {
    return {'f',
            sizeof(T),
            T::format::exponent_bits,
            T::format::mantissa_bits,
            T::format::bias,
            static_cast<int>(T::format::specials)};
  } else if constexpr (std::is_floating_point_v<T>) {
    return {'f', sizeof(T)};
  } else {
    static_assert(std::integral<T>,
                  "lowprec: a checkpoint takes objects with a member list_state(lp::state_list&), "
                  "and numbers or views of numbers under lp::named");
    return {std::same_as<T, bool> ? 'b' : (std::is_signed_v<T> ? 'i' : 'u'), sizeof(T)};
  }
}

// For arrays that no executor computes on.
struct host_memory {};

template <>
struct backend<host_memory> {
  static void copy(host_memory /*exec*/, void* target, const void* source, std::size_t bytes) {
    if (bytes > 0) std::memcpy(target, source, bytes);
  }
};

// Whether a float is finite and has no sign.
inline bool is_magnitude(const void* value) {
  return __builtin_bit_cast(std::uint32_t, *static_cast<const float*>(value)) < 0x7f800000U;
}

// Arrays pass through the host's memory in pieces of this many elements.
inline constexpr index_t piece_length = index_t{1} << 17;

struct state_entry {
  std::string name;
  number_kind kind;
  std::vector<index_t> shape;
  const void* data;  // tells one array from another
  // Between a piece of the array and the host's memory.
  std::function<void(index_t first, index_t count, void* piece)> read;
  std::function<void(index_t first, index_t count, const void* piece)> write;

  // Another name for the same values, which serves if this one is missing or has another type.
  std::string stand_in{};
  // For when the file has neither. Without it, that is an error.
  std::function<void()> reset{};
  bool resets_for_another_shape = false;
  // Whether a file's value, already in this entry's type, may be loaded.
  bool (*admits)(const void* value) = nullptr;
  index_t unit = 1;            // pieces begin at multiples of this
  bool is_converted = false;   // `data` holds it in another form
  bool is_rounded = false;     // so that what is loaded is not quite the file's
  bool keeps_type = false;     // whatever type an export is asked for
  bool holds_filters = false;  // K, R, S, C, which PyTorch stores as K, C, R, S

  // Entries are moved about by the dozen, and inlining that would take the compiler seconds.
  state_entry(std::string own_name, number_kind own_kind, std::vector<index_t> own_shape,
              const void* own_data)
      : name(std::move(own_name)), kind(own_kind), shape(std::move(own_shape)), data(own_data) {}
  [[gnu::noinline]] state_entry(const state_entry&) = default;
  [[gnu::noinline]] state_entry(state_entry&&) = default;
  [[gnu::noinline]] state_entry& operator=(const state_entry&) = default;
  [[gnu::noinline]] state_entry& operator=(state_entry&&) = default;
  [[gnu::noinline]] ~state_entry() = default;

  template <class T, class Exec>
  static state_entry of(std::string name, const Exec& exec, T* data,
                        std::vector<index_t> shape = {}) {
    using value = std::remove_const_t<T>;
    return of(std::move(name), exec, const_cast<value*>(data), kind_of<value>(), std::move(shape));
  }

  template <class Exec>
  LOWPREC_DETAIL_SETUP static state_entry of(std::string name, const Exec& exec, void* data,
                                             number_kind kind, std::vector<index_t> shape) {
    const auto bytes = [kind](index_t count) {
      return static_cast<std::size_t>(count * kind.bytes);
    };
    auto* const first_byte = static_cast<std::byte*>(data);
    state_entry entry(std::move(name), kind, std::move(shape), data);
    entry.read = [=](index_t first, index_t count, void* piece) {
      backend<Exec>::copy(exec, piece, first_byte + bytes(first), bytes(count));
    };
    entry.write = [=](index_t first, index_t count, const void* piece) {
      backend<Exec>::copy(exec, first_byte + bytes(first), piece, bytes(count));
    };
    return entry;
  }

  // Elements of 4 or 6 bits, with no bit to spare.
  template <class Exec>
  static state_entry packed(std::string name, const Exec& exec, const void* data, number_kind kind,
                            std::vector<index_t> shape) {
    state_entry entry = of(std::move(name), exec, const_cast<void*>(data), kind, std::move(shape));
    entry.read = [kind, bytes = entry.read](index_t first, index_t count, void* piece) {
      bytes(kind.packed_bytes(first), kind.packed_bytes(count), piece);
      unpack_codes(piece, count, kind.bits());
    };
    entry.write = [kind, bytes = entry.write](index_t first, index_t count, const void* piece) {
      const auto* const first_code = static_cast<const std::byte*>(piece);
      std::vector<std::byte> codes(first_code, first_code + count);
      pack_codes(codes.data(), count, kind.bits());
      bytes(kind.packed_bytes(first), kind.packed_bytes(count), codes.data());
    };
    entry.is_converted = true;
    entry.unit = kind.bits() == 4 ? 2 : 4;
    return entry;
  }

  // An array of `T` that is kept in another form. `convert(first, count, source, target)` takes a
  // piece from `source` or gives it to `target`, whichever is not null, in the executor's memory.
  template <class T, class Exec, class Convert>
  static state_entry converted(std::string name, const Exec& exec, const void* data,
                               std::vector<index_t> shape, const Convert& convert,
                               index_t unit = 1) {
    state_entry entry(std::move(name), kind_of<T>(), std::move(shape), data);
    entry.read = [=](index_t first, index_t count, void* piece) {
      buffer<T, Exec> staged(count, exec);
      convert(first, count, nullptr, staged.data());
      staged.copy_to(static_cast<T*>(piece), count);
    };
    entry.write = [=](index_t first, index_t count, const void* piece) {
      const auto staged = copied(exec, static_cast<const T*>(piece), count);
      convert(first, count, staged.data(), nullptr);
    };
    entry.is_converted = true;
    entry.unit = unit;
    return entry;
  }

  index_t size() const {
    index_t count = 1;
    for (const index_t length : shape) count *= length;
    return count;
  }

  // f(first, count)
  template <class F>
  static void for_each_piece(index_t size, const F& f, index_t length = piece_length) {
    for (index_t first = 0; first < size; first += length) f(first, smaller(size - first, length));
  }

  state_entry laid_out_as(const parameter_record* weights) && {
    holds_filters = shape.size() == 4 && weights != nullptr && weights->holds_filters;
    return std::move(*this);
  }

  // For an array of floats, each of which becomes `f` of the file's.
  template <class F>
  state_entry loaded_through(const F& f) && {
    write = [plain = write, f](index_t first, index_t count, const void* piece) {
      const auto* const stored = static_cast<const float*>(piece);
      std::vector<float> values(stored, stored + count);
      for (float& each : values) each = f(each);
      plain(first, count, values.data());
    };
    return std::move(*this);
  }

  state_entry or_from(std::string other_name) && {
    stand_in = std::move(other_name);
    return std::move(*this);
  }

  state_entry or_else(std::function<void()> instead) && {
    reset = std::move(instead);
    return std::move(*this);
  }

  LOWPREC_DETAIL_ON_DEMAND
  LOWPREC_DETAIL_SETUP state_entry or_zeros() && {
    reset = [write = write, size = size(), bytes = kind.bytes] {
      const std::vector<std::byte> zeros(
          static_cast<std::size_t>(smaller(size, piece_length) * bytes));
      for_each_piece(size,
                     [&](index_t first, index_t count) { write(first, count, zeros.data()); });
    };
    return std::move(*this);
  }

  state_entry checked_by(bool (*check)(const void*)) && {
    admits = check;
    return std::move(*this);
  }

  // A counter: zero if it is missing, and far from overflowing.
  LOWPREC_DETAIL_ON_DEMAND
  LOWPREC_DETAIL_SETUP state_entry as_count() && {
    return std::move(*this).or_zeros().checked_by([](const void* value) {
      return *static_cast<const std::uint64_t*>(value) <= std::uint64_t{largest_span};
    });
  }
};

}  // namespace lowprec::detail
