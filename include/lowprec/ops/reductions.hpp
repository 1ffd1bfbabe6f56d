// sum, dot and norm. Only the length of an array decides the order of its additions.
#pragma once

#include <cmath>
#include <concepts>
#include <cstddef>
#include <string_view>
#include <type_traits>

#include "lowprec/ops/launch.hpp"
#include "lowprec/ops/machinery/checks.hpp"

namespace lowprec {
namespace detail {

// The terms of each reduction. `add` returns `sum` plus those at a cursor, and `read` widens an
// array's elements to the type of the sum.

template <class X>
struct plain_terms {
  X x;

  template <class Lanes, class Read>
  LOWPREC_LANEWISE Lanes add(const Lanes& sum, const Read& read) const {
    return sum + read(x);
  }
};

template <class X, class Y>
struct product_terms {
  X x;
  Y y;

  template <class Lanes, class Read>
  LOWPREC_LANEWISE Lanes add(const Lanes& sum, const Read& read) const {
    return lane::mul_add(read(x), read(y), sum);
  }
};

template <class X, class Scale>
struct square_terms {
  X x;
  Scale scale;

  template <class Lanes, class Read>
  LOWPREC_LANEWISE Lanes add(const Lanes& sum, const Read& read) const {
    const Lanes scaled = read(x) * scale;
    return lane::mul_add(scaled, scaled, sum);
  }
};

// An item is a run of whole chunks. Their sums meet in double, so a float's error does not grow
// with the length of the array.
template <class Accumulator, class Terms>
struct reduction_kernel {
  Terms terms;
  index_t size;
  index_t item_size;
  double* sums;  // one for each item

  template <class Team>
  LOWPREC_LANEWISE void operator()(const Team& team, index_t item) const {
    const index_t end = smaller((item + 1) * item_size, size);
    double share = 0;
    for (index_t begin = item * item_size; begin < end; begin += chunk_size)
      share += share_of_chunk(team, begin, smaller(begin + chunk_size, end));
    const double total = team.reduce(share, plus{});
    if (team.leads()) sums[item] = total;
  }

  template <class Team>
  LOWPREC_LANEWISE double share_of_chunk(const Team& team, index_t begin, index_t end) const {
    using isa = typename Team::isa;
    constexpr bool in_floats = std::same_as<Accumulator, float>;
    using lanes = std::conditional_t<in_floats, typename isa::f32, double_lanes<isa>>;
    // The sums take turns, so that an addition need not wait for the one before it.
    constexpr int turns = has_whole_form<Team> ? 1 : 4;
    lanes partial[turns];
    unroll<turns>([&](int i) LOWPREC_INLINE { partial[i] = Accumulator{0}; });
    team.each(begin, end, [&](const typename Team::cursor& at) LOWPREC_INLINE {
      const lanes next = terms.add(partial[0], [&](const auto& array) LOWPREC_INLINE {
        prefetch_ahead(at, array);
        if constexpr (in_floats) {
          return at.load(array);
        } else {
          return as_doubles<isa>(at.load(array));
        }
      });
      unroll<turns - 1>([&](int i) LOWPREC_INLINE { partial[i] = partial[i + 1]; });
      partial[turns - 1] = next;
    });
    unroll<turns - 1>([&](int i) LOWPREC_INLINE { partial[0] = partial[0] + partial[i + 1]; });
    return sum_of_lanes<isa>(as_doubles<isa>(partial[0]));
  }
};

template <class Accumulator, class Exec, class Terms>
double reduce(const Exec& exec, index_t size, const Terms& terms) {
  if (size == 0) return 0;
  constexpr index_t most_items = 1024;
  const index_t item_size = round_up(ceil_div(size, most_items), chunk_size);
  const index_t items = ceil_div(size, item_size);
  double sums[most_items];
  const auto run = [&](void* target) {
    launch(
        exec, items, smaller(size, item_size),
        reduction_kernel<Accumulator, Terms>{terms, size, item_size, static_cast<double*>(target)});
  };
  if constexpr (backend<Exec>::is_host_memory) {
    run(sums);
  } else {
    const std::size_t bytes = static_cast<std::size_t>(items) * sizeof(double);
    backend<Exec>::with_scratch(exec, bytes, [&](void* memory) {
      run(memory);
      backend<Exec>::copy(exec, sums, memory, bytes);
    });
  }
  for (index_t distance = 1; distance < items; distance *= 2) {
    for (index_t i = 0; i + distance < items; i += 2 * distance) sums[i] += sums[i + distance];
  }
  return sums[0];
}

// Doubles are never rounded to floats on their way into a sum.
template <class Result, class... T>
using accumulator_for = std::conditional_t<(is_double<T> || ...), double, Result>;

// It sums the squares as they are, and only if that left the safe range sums them again: floats as
// doubles, and doubles scaled by a power of two.
template <class Accumulator, class Exec, class X>
double norm_of(const Exec& exec, index_t size, const X& x) {
  const auto scaled_sum = [&](Accumulator scale) {
    return reduce<Accumulator>(exec, size, square_terms<X, Accumulator>{x, scale});
  };
  const double squares = scaled_sum(1);
  const bool overflowed = !sticky::is_finite(squares);
  // Above these limits, all the squares that vanished together are under the sum's last bit.
  const double least_safe = std::same_as<Accumulator, float> ? 0x1p-60 : 0x1p-900;
  if (!overflowed && squares >= least_safe) return std::sqrt(squares);
  if constexpr (std::same_as<Accumulator, float>) {
    return norm_of<double>(exec, size, x);
  } else {
    const double scale = overflowed ? 0x1p-600 : 0x1p600;
    return std::sqrt(scaled_sum(scale)) / scale;
  }
}

// Checks the arrays, and returns f(arrays...) for what a cursor takes: pointers, if all are
// contiguous.
template <class Result, class Exec, class F, any_view... Views>
Result with_reduced_arrays(std::string_view operation, const Exec& exec, const F& f,
                           const Views&... arrays) {
  static_assert(std::same_as<Result, float> || std::same_as<Result, double>,
                "lowprec: sum, dot and norm accumulate in float or in double");
  check_real_types<Result, typename Views::element_type...>();
  (check_reach(operation, exec, "an array", memory_of(arrays)), ...);
  if constexpr (!backend<Exec>::is_host_memory) {
    if (backend<Exec>::is_capturing(exec))
      fail(operation, "it returns its result to the host, so a CUDA graph cannot capture it");
  }
  if ((arrays.is_contiguous() && ...)) return static_cast<Result>(f(const_data(arrays)...));
  return static_cast<Result>(f(with_any_strides(arrays)...));
}

}  // namespace detail

/// The sum of all elements, accumulated in `Result`, which is float or double. On a GPU these three
/// wait for their result.
template <class Result, class Exec, detail::any_view X>
[[nodiscard]] Result sum(const Exec& exec, const X& x) {
  using accumulator = detail::accumulator_for<Result, typename X::element_type>;
  const auto reduce = [&]<class Array>(const Array& array) {
    return detail::reduce<accumulator>(exec, x.size(), detail::plain_terms<Array>{array});
  };
  return detail::with_reduced_arrays<Result>("sum", exec, reduce, x);
}

/// The sum of the products of the elements of two arrays of one shape.
template <class Result, class Exec, detail::any_view X, detail::any_view Y>
[[nodiscard]] Result dot(const Exec& exec, const X& x, const Y& y) {
  static_assert(X::rank == Y::rank, "lowprec: dot takes two arrays of the same rank");
  using accumulator =
      detail::accumulator_for<Result, typename X::element_type, typename Y::element_type>;
  detail::check_shape("dot", "y", y, x.shape());
  const auto reduce = [&]<class A, class B>(const A& a, const B& b) {
    return detail::reduce<accumulator>(exec, x.size(), detail::product_terms<A, B>{a, b});
  };
  return detail::with_reduced_arrays<Result>("dot", exec, reduce, x, y);
}

/// The 2-norm of all elements. It neither overflows nor vanishes if `Result` can hold it.
template <class Result, class Exec, detail::any_view X>
[[nodiscard]] Result norm(const Exec& exec, const X& x) {
  using accumulator = detail::accumulator_for<Result, typename X::element_type>;
  const auto reduce = [&](const auto& array) {
    return detail::norm_of<accumulator>(exec, x.size(), array);
  };
  return detail::with_reduced_arrays<Result>("norm", exec, reduce, x);
}

}  // namespace lowprec
