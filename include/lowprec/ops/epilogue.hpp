// What happens to a product's fp32 sums before they are rounded and stored.
#pragma once

#include <concepts>
#include <cstddef>
#include <string_view>

#include "lowprec/ops/machinery/checks.hpp"
#include "lowprec/ops/machinery/cursor.hpp"
#include "lowprec/ops/machinery/functor.hpp"

namespace lowprec {
namespace detail {

// It tests the bits, so that it needs no vector unit and a flushed subnormal does not count as 0.
LOWPREC_LANEWISE inline bool is_zero(float value) { return lane::to_bits(value) << 1U == 0; }

// An `axpby` for sums in fp32.
struct float_factors {
  float alpha = 1;
  float beta = 0;

  template <class Axpby>
  LOWPREC_LANEWISE static float_factors of(const Axpby& given) {
    return {static_cast<float>(given.alpha), static_cast<float>(given.beta)};
  }

  template <class Lane, class Site>
  LOWPREC_LANEWISE Lane operator()(const Lane& sum, const Site& site) const {
    if (is_zero(beta)) return sum * alpha;
    return lane::mul_add(site.previous(), beta, sum * alpha);
  }
};

// Where a register of sums belongs: `count` neighbouring columns of one row of the output.
template <class Isa, class Out>
class output_site {
 public:
  using isa = Isa;
  using lanes = typename Isa::f32;

  LOWPREC_LANEWISE output_site(Out* first, index_t stride, index_t row, index_t column, int count)
      : first_(first), stride_(stride), row_(row), column_(column), count_(count) {}

  LOWPREC_LANEWISE index_t row() const { return row_; }
  LOWPREC_LANEWISE index_t column() const { return column_; }
  LOWPREC_LANEWISE int count() const { return count_; }

  LOWPREC_LANEWISE lanes previous() const { return gather_lanes<Isa>(first_, stride_, count_); }

  template <class T>
  LOWPREC_LANEWISE lanes load(const array_view<T, 1>& per_column) const {
    return gather_lanes<Isa>(&per_column(column_), per_column.stride(0), count_);
  }

  template <class T>
  LOWPREC_LANEWISE lanes load(const array_view<T, 2>& like_output) const {
    return gather_lanes<Isa>(&like_output(row_, column_), like_output.stride(1), count_);
  }

  template <class Drawn, class Overflow>
  LOWPREC_LANEWISE void store(const lanes& values, const Drawn& rounding, Overflow overflow) const {
    scatter_lanes<Isa>(first_, stride_, values, count_, rounding, overflow);
  }

 private:
  Out* first_;
  index_t stride_;
  index_t row_;
  index_t column_;
  int count_;
};

template <class Epilogue, class Site>
LOWPREC_LANEWISE typename Site::lanes apply_epilogue(const Epilogue& epilogue,
                                                     const typename Site::lanes& sums,
                                                     const Site& site) {
  using isa = typename Site::isa;
  if constexpr (lanewise_functor<Epilogue>) {
    if constexpr (std::invocable<const Epilogue&, const typename Site::lanes&, const Site&>) {
      return call_functor(epilogue, sums, site);
    } else {
      return call_functor(epilogue, sums);
    }
  } else if constexpr (std::invocable<const Epilogue&, float, index_t, index_t>) {
    const auto sum = lane_array<isa, float>::rounded(sums);
    const auto result = [&](int i) LOWPREC_INLINE {
      return call_scalar(epilogue, sum.lane[i], site.row(), site.column() + i);
    };
    return lane_array<isa, float>::of(site.count(), result).widened();
  } else {
    return call_on_lanes<isa>(epilogue, site.count(), sums);
  }
}

// An epilogue that reads arrays of its own has a `check`, which sees the output first.
template <class Exec, class Epilogue, class Out, std::size_t Rank>
void check_epilogue(std::string_view operation, const Exec& exec, const Epilogue& epilogue,
                    const array_view<Out, Rank>& output, index_t columns) {
  if constexpr (!lanewise_functor<Epilogue>) {
    static_assert(
        std::invocable<const Epilogue&, float, index_t, index_t> ||
            std::invocable<const Epilogue&, float>,
        "lowprec: an epilogue is const-callable as f(sum) or f(sum, row, column); to pass "
        "only a rounding, put lp::axpby{} before it");
  }
  if constexpr (requires { epilogue.check(operation, exec, output, columns); }) {
    epilogue.check(operation, exec, output, columns);
  }
}

// A bias that may be empty, so that layers with and without one share their kernels.
template <class T>
struct optional_bias {
  static constexpr bool lanewise = true;
  array_view<const T, 1> values;

  template <class Lane, class Site>
  LOWPREC_LANEWISE Lane operator()(const Lane& sum, const Site& site) const {
    return values.extent(0) == 0 ? sum : sum + site.load(values);
  }
};

// All that a back end needs to turn sums into output, seen as a matrix with `columns` columns.
template <class Epilogue, class Rounding, class Overflow>
struct output_stage {
  Epilogue epilogue;
  Rounding rounding;
  index_t columns;

  template <class Site, class Prepared>
  LOWPREC_LANEWISE void finish(const typename Site::lanes& sums, const Site& site,
                               const Prepared& prepared) const {
    if constexpr (std::same_as<Rounding, nearest_even>) {
      site.store(apply_epilogue(epilogue, sums, site), nearest_or_flushed{}, Overflow{});
    } else {
      site.store(apply_epilogue(epilogue, sums, site),
                 draw<typename Site::isa::u32>(prepared, site.row() * columns + site.column()),
                 Overflow{});
    }
  }
};

// The checks that all products share.
template <class Exec, class Out, std::size_t Rank, class Epilogue, class Rounding, class Overflow>
auto checked_output_stage(std::string_view operation, const Exec& exec,
                          const array_view<Out, Rank>& output, index_t columns,
                          const Epilogue& epilogue, const Rounding& rounding,
                          Overflow /*overflow*/) {
  check_policies<Rounding, Overflow>();
  detail::check_distinct_elements(operation, "the output", output);
  check_reach(operation, exec, "the output", output);
  check_epilogue(operation, exec, epilogue, output, columns);
  return output_stage<std::decay_t<const Epilogue&>, Rounding, Overflow>{
      epilogue, checked_rounding(operation, exec, rounding), columns};
}

}  // namespace detail

/// `alpha * sum + beta * old`. With `beta == 0` the old output is not read. A product that sums in
/// fp32 rounds both factors to floats.
struct axpby {
  static constexpr bool lanewise = true;
  double alpha = 1;
  double beta = 0;

  template <class Lane, class Site>
  LOWPREC_LANEWISE Lane operator()(const Lane& sum, const Site& site) const {
    return detail::float_factors::of(*this)(sum, site);
  }

  template <class Exec, class Output>
  void check(std::string_view operation, const Exec& /*exec*/, const Output& /*output*/,
             index_t /*columns*/) const {
    const auto fits = [](double factor) {
      return detail::is_double<typename Output::element_type>
                 ? detail::sticky::is_finite(factor)
                 : lane::is_finite(static_cast<float>(factor));
    };
    if (!fits(alpha) || !fits(beta))
      detail::fail(operation, "alpha and beta must be finite, not ", alpha, " and ", beta);
  }
};

/// Adds one value per column of the output: `lp::bias{lp::view(b)}`.
template <class T>
struct bias {
  static constexpr bool lanewise = true;
  array_view<const T, 1> values;

  template <class Lane, class Site>
  LOWPREC_LANEWISE Lane operator()(const Lane& sum, const Site& site) const {
    return sum + site.load(values);
  }

  template <class Exec, class Output>
  void check(std::string_view operation, const Exec& exec, const Output& output,
             index_t columns) const {
    detail::check_shape(operation, "the bias", values, {columns});
    detail::check_reach(operation, exec, "the bias", values);
    detail::check_apart(operation, "the output", output, "the bias", values);
  }
};

template <class T>
bias(array_view<T, 1>) -> bias<std::remove_const_t<T>>;

/// Epilogues in order: `lp::chain{lp::bias{b}, lp::relu{}}`. Chains nest.
template <class First, class Second>
struct chain {
  static constexpr bool lanewise = true;
  First first;
  Second second;

  template <class Lane, class Site>
  LOWPREC_LANEWISE Lane operator()(const Lane& sum, const Site& site) const {
    return detail::apply_epilogue(second, detail::apply_epilogue(first, sum, site), site);
  }

  template <class Exec, class Output>
  void check(std::string_view operation, const Exec& exec, const Output& output,
             index_t columns) const {
    detail::check_epilogue(operation, exec, first, output, columns);
    detail::check_epilogue(operation, exec, second, output, columns);
  }
};

template <class First, class Second>
chain(First, Second) -> chain<First, Second>;

}  // namespace lowprec
