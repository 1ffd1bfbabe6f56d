// What the bindings for NumPy share. Python allocates every array, and names its element type.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/string_view.h>

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <optional>
#include <string>
#include <string_view>
#include <tuple>

#include "lowprec/compiled/ops.hpp"
#include "lowprec/ops/gemm.hpp"
#include "released_gil.hpp"

namespace lowprec::python::arrays {

namespace nb = nanobind;

// An array's memory, through the buffer protocol. NumPy refuses to give ml_dtypes' arrays to
// DLPack, but it lends their memory to a caller that does not ask for their type.
class memory {
 public:
  static memory to_read(nb::handle array) { return {array, PyBUF_STRIDES}; }
  static memory to_write(nb::handle array) { return {array, PyBUF_STRIDES | PyBUF_WRITABLE}; }

  memory(const memory&) = delete;
  memory& operator=(const memory&) = delete;
  ~memory() { PyBuffer_Release(&lent_); }

  index_t size() const { return lent_.len / detail::larger(lent_.itemsize, 1); }

  // With its own shape and strides.
  template <class T, std::size_t Rank>
  array_view<T, Rank> as() const {
    if (lent_.ndim != Rank)
      detail::fail("lowprec", "an array has ", lent_.ndim, " axes, not ", Rank);
    index_t shape[Rank];
    index_t strides[Rank];
    for (std::size_t axis = 0; axis < Rank; ++axis)
      shape[axis] = lent_.shape[axis], strides[axis] = lent_.strides[axis] / index_t{sizeof(T)};
    return {data<T>(), shape, strides};
  }

  // All elements of a contiguous array of any rank.
  template <class T>
  array_view<T, 1> elements() const {
    if (PyBuffer_IsContiguous(&lent_, 'C') == 0)
      detail::fail("lowprec", "an array is not contiguous");
    return view(data<T>(), size());
  }

 private:
  memory(nb::handle array, int flags) {
    if (PyObject_GetBuffer(array.ptr(), &lent_, flags) != 0) throw nb::python_error();
  }

  template <class T>
  T* data() const {
    if (lent_.itemsize != sizeof(T))
      detail::fail("lowprec", "an array's elements have ", lent_.itemsize, " bytes, not ",
                   sizeof(T));
    return static_cast<T*>(lent_.buf);
  }

  Py_buffer lent_{};
};

// A type of the library, under the name that Python gives it.
template <class T>
struct choice {
  std::string_view name;
};

[[noreturn, gnu::cold]] inline void refuse(std::string_view argument, std::string_view given,
                                           std::initializer_list<std::string_view> names) {
  std::string list;
  for (const std::string_view name : names)
    list += detail::text_of(list.empty() ? "'" : ", '", name, "'");
  throw error(detail::text_of(argument, " must be one of ", list, ", not '", given, "'"));
}

// f(choice<T>), for the one that has the given name.
template <class... T, class F>
void choose(std::string_view argument, std::string_view given,
            const std::tuple<choice<T>...>& choices, const F& f) {
  if (!((std::get<choice<T>>(choices).name == given && (f(choice<T>{}), true)) || ...))
    refuse(argument, given, {std::get<choice<T>>(choices).name...});
}

// The same seed gives the same noise in every call.
template <class Rounding>
Rounding rounding_with([[maybe_unused]] std::uint64_t seed, [[maybe_unused]] index_t first = 0) {
  if constexpr (std::same_as<Rounding, stochastic>) {
    return {.seed = seed, .step = 0, .index = first};
  } else {
    return {};
  }
}

// Runs `f`, which touches about `elements` and no Python object. Short work keeps the GIL, because
// another thread could hold on to it for milliseconds.
template <class F>
void compute(index_t elements, const F& f) {
  constexpr index_t shortest_to_release = 4096;
  try {
    std::optional<released_gil> released;
    if (elements >= shortest_to_release) released.emplace();
    f();
  } catch (const error& invalid) {
    // A registered translator would also catch the errors of the modules for PyTorch.
    throw nb::value_error(invalid.what());
  }
}

inline constexpr std::tuple arithmetics{choice<as_stored>{"as_stored"},
                                        choice<block_int16>{"block_int16"},
                                        choice<block_int8>{"block_int8"}};

inline constexpr std::tuple roundings{choice<nearest_even>{"nearest_even"},
                                      choice<stochastic>{"stochastic"},
                                      choice<nearest_away>{"nearest_away"},
                                      choice<toward_zero>{"toward_zero"},
                                      choice<upward>{"upward"},
                                      choice<downward>{"downward"},
                                      choice<to_odd>{"to_odd"}};
inline constexpr std::tuple overflows{choice<no_saturate>{"no_saturate"},
                                      choice<saturate>{"saturate"},
                                      choice<saturate_keep_inf>{"saturate_keep_inf"}};

// The types that products and reductions read where they are.
inline constexpr std::tuple operands{
    choice<float>{"float32"}, choice<bfloat16>{"bfloat16"}, choice<half>{"float16"},
    choice<float8_e4m3fn>{"float8_e4m3fn"}, choice<float8_e5m2>{"float8_e5m2"}};
inline constexpr auto real_operands =
    std::tuple_cat(operands, std::tuple{choice<double>{"float64"}});

void bind_cast(nb::module_& module);
void bind_blocks(nb::module_& module);
void bind_matmul(nb::module_& module);
void bind_reductions(nb::module_& module);
void bind_round_to(nb::module_& module);

}  // namespace lowprec::python::arrays
