// Argument checks that every operation shares.
#pragma once

#include <concepts>
#include <cstddef>
#include <string_view>
#include <type_traits>

#include "lowprec/core/error.hpp"
#include "lowprec/core/executor.hpp"
#include "lowprec/core/view.hpp"
#include "lowprec/number/basic_float.hpp"
#include "lowprec/ops/machinery/overlap.hpp"

namespace lowprec::detail {

template <class Output, class... Inputs>
constexpr void check_element_types() {
  static_assert(element<Output> && (element<Inputs> && ...),
                "lowprec: arrays hold float or a lowprec number type such as lp::half");
  static_assert(!std::is_const_v<Output>, "lowprec: the output must not be a view of const");
}

template <class T>
inline constexpr bool is_double = std::is_same_v<const T, const double>;

// The same for an operation that also takes doubles.
template <class Output, class... Inputs>
constexpr void check_real_types() {
  static_assert(
      (element<Output> || is_double<Output>)&&((element<Inputs> || is_double<Inputs>)&&...),
      "lowprec: arrays hold float or double, or a lowprec number type such as lp::half");
  static_assert(!std::is_const_v<Output>, "lowprec: the output must not be a view of const");
}

template <class View>
void check_shape(std::string_view operation, std::string_view name, const View& array,
                 const index_t (&expected)[View::rank]) {
  for (std::size_t axis = 0; axis < View::rank; ++axis) {
    if (array.extent(axis) != expected[axis]) {
      fail(operation, name, " has shape ", shape_text(array), " but must have ",
           list_text(expected));
    }
  }
}

template <class T, std::size_t Rank>
void check_contiguous(std::string_view operation, std::string_view name,
                      const array_view<T, Rank>& array) {
  if (!array.is_contiguous()) {
    fail(operation, name, " must be contiguous, but has shape ", shape_text(array), " and strides ",
         list_text(array.strides()));
  }
}

template <class Exec>
void check_reach(std::string_view operation, const Exec& exec, std::string_view name,
                 const void* pointer) {
  if constexpr (!backend<Exec>::is_host_memory) {
    if (pointer != nullptr && !backend<Exec>::can_reach(exec, pointer)) {
      fail(operation, "the device cannot reach the memory of ", name);
    }
  }
}

// It asks about the first and the last byte, which also catches most shapes that run past their
// allocation.
template <class Exec, class T, std::size_t Rank>
void check_reach(std::string_view operation, const Exec& exec, std::string_view name,
                 const array_view<T, Rank>& array) {
  if (backend<Exec>::is_host_memory || array.size() == 0) return;
  const byte_range all = detail::bytes_of(array);
  for (const index_t address : {all.first, all.first + all.length - 1}) {
    // NOLINTNEXTLINE(performance-no-int-to-ptr): it is only asked about
    check_reach(operation, exec, name, reinterpret_cast<const void*>(address));
  }
}

// The host cannot read a device's indices, so there the kernels answer a wrong one with NaN.
template <class Exec, class Index>
void check_indices(std::string_view operation, const Exec& exec, std::string_view role,
                   const array_view<Index, 1>& indices, index_t count, std::string_view counted,
                   index_t also_allowed = 0) {
  static_assert(std::integral<Index>, "lowprec: labels and indices are integers");
  check_contiguous(operation, role, indices);
  check_reach(operation, exec, role, indices);
  for (index_t row = 0; backend<Exec>::is_host_memory && row < indices.size(); ++row) {
    const auto index = static_cast<index_t>(indices(row));
    if ((index < 0 || index >= count) && (index != also_allowed || count == 0)) {
      fail(operation, "row ", row, " has ", role, " ", index, ", but there are ", count, " ",
           counted);
    }
  }
}

// What an operation gives to its kernels in place of the user's rounding. It may use up a step of
// fresh noise, so it comes after the other checks.
template <class Exec, class Rounding>
[[nodiscard]] Rounding checked_rounding(std::string_view operation, const Exec& exec,
                                        const Rounding& rounding) {
  if constexpr (std::is_same_v<Rounding, stochastic> && !backend<Exec>::is_host_memory) {
    check_reach(operation, exec, "the rounding's step", rounding.step.source());
    if (wants_fresh_noise(rounding) && backend<Exec>::is_capturing(exec)) {
      fail(operation,
           "every replay of a captured graph would repeat this noise; give "
           "lp::stochastic a step in the device's memory, such as opt.steps_ptr()");
    }
  }
  return for_one_call(operation, rounding);
}

// Work on different streams would not wait for each other.
template <class Exec>
void check_one_stream([[maybe_unused]] std::string_view operation, [[maybe_unused]] const Exec& a,
                      [[maybe_unused]] const Exec& b) {
  if constexpr (!backend<Exec>::is_host_memory) {
    if (a.stream() != b.stream()) fail(operation, "the executors must be on one stream");
  }
}

// For what a product reads.
template <class Exec, class Operand, class Output>
[[gnu::always_inline]] inline void check_operand(std::string_view operation, const Exec& exec,
                                                 std::string_view name, const Operand& operand,
                                                 std::string_view output_name,
                                                 const Output& output) {
  detail::check_apart(operation, output_name, output, name, operand);
  check_reach(operation, exec, name, operand);
}

// For element-wise work, where the output may be the very same elements as an input.
template <class Out, class In, std::size_t Rank>
void check_in_place_or_apart(std::string_view operation, const array_view<Out, Rank>& output,
                             const array_view<In, Rank>& input) {
  bool in_place =
      sizeof(Out) == sizeof(In) && static_cast<const void*>(output.data()) == input.data();
  for (std::size_t axis = 0; axis < Rank; ++axis) {
    in_place = in_place && (output.extent(axis) == 1 || output.stride(axis) == input.stride(axis));
  }
  if (!in_place) detail::check_apart(operation, "the output", output, "an input", input);
}

// For settings. Tests the bits first, so that NaN is refused under -ffast-math too.
inline void check_range(std::string_view operation, std::string_view name, float value, bool within,
                        std::string_view range) {
  if (!lane::is_finite(value) || !within) {
    fail(operation, name, " must be finite and ", range, ", not ", value);
  }
}

inline void check_not_negative(std::string_view operation, std::string_view name, float value) {
  check_range(operation, name, value, value >= 0, "at least 0");
}

inline void check_fraction(std::string_view operation, std::string_view name, float value) {
  check_range(operation, name, value, value >= 0 && value <= 1, "from 0 to 1");
}

inline void check_at_least(std::string_view operation, std::string_view name, index_t value,
                           index_t least) {
  if (value < least) fail(operation, name, " must be at least ", least, ", not ", value);
}

}  // namespace lowprec::detail
