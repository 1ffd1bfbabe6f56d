// A product that a loop repeats on other arrays of the same shapes.
#pragma once

#include <concepts>
#include <cstdint>
#include <type_traits>

#include "lowprec/ops/gemm.hpp"

namespace lowprec {

/// Made by `prepare_gemm`. It keeps the shapes, the strides, the epilogue and the rounding.
template <class Matmul, class Exec, class A, class B, class C, class Stage>
class prepared_gemm {
  using backend = detail::backend_for<Matmul, Exec>;

 public:
  prepared_gemm(const Exec& exec, const array_view<const A, 2>& a, const array_view<const B, 2>& b,
                const array_view<C, 2>& c, const Stage& stage)
      : exec_(exec),
        a_(a),
        b_(b),
        c_(c),
        stage_(stage),
        of_a_(around(a)),
        of_b_(around(b)),
        of_c_(around(c)) {
    if constexpr (backend::is_host_memory) {
      if (c.size() > 0) plan_ = backend::plan_small_gemm(a, b, c, stage);
    }
  }

  /// Multiplies the matrices whose first elements these are.
  void operator()(const A* a, const B* b, C* c) const {
    if constexpr (backend::is_host_memory) {
      const bool is_plainly_sound = a != nullptr && b != nullptr && c != nullptr &&
                                    are_apart(c, of_c_, a, of_a_) && are_apart(c, of_c_, b, of_b_);
      if (plan_ && is_plainly_sound) [[likely]] {
        if constexpr (!std::same_as<decltype(stage_.epilogue), axpby>)
          detail::check_epilogue("gemm", exec_, stage_.epilogue, moved(c_, c), c_.extent(1));
        return backend::small_gemm(exec_, *plan_, a, b, c, stage_of_this_call());
      }
    }
    check_and_run(moved(a_, a), moved(b_, b), moved(c_, c));
  }

 private:
  // A matrix's bytes, counted from its first element.
  template <class T>
  static detail::byte_range around(const array_view<T, 2>& matrix) {
    const detail::byte_range all = detail::bytes_of(matrix);
    return {all.first - address_of(matrix.data()), all.length};
  }

  static index_t address_of(const void* pointer) {
    return reinterpret_cast<std::intptr_t>(pointer);
  }

  static bool are_apart(const void* one, detail::byte_range of_one, const void* other,
                        detail::byte_range of_other) {
    const index_t gap = address_of(other) + of_other.first - address_of(one) - of_one.first;
    return gap >= of_one.length || -gap >= of_other.length;
  }

  template <class T>
  static array_view<T, 2> moved(const array_view<T, 2>& matrix, T* first) {
    return {first, matrix.shape(), matrix.strides()};
  }

  [[gnu::noinline]] void check_and_run(const array_view<const A, 2>& a,
                                       const array_view<const B, 2>& b,
                                       const array_view<C, 2>& c) const {
    detail::checked_gemm(exec_, a, b, c, stage_.epilogue, nearest_even{}, no_saturate{});
    const Stage& stage = stage_of_this_call();
    if (c.size() > 0) backend::gemm(exec_, a, b, c, stage);
  }

  decltype(auto) stage_of_this_call() const {
    if constexpr (std::same_as<decltype(stage_.rounding), stochastic>) {
      return Stage{stage_.epilogue, detail::checked_rounding("gemm", exec_, stage_.rounding),
                   stage_.columns};
    } else {
      return (stage_);
    }
  }

  Exec exec_;
  array_view<const A, 2> a_;
  array_view<const B, 2> b_;
  array_view<C, 2> c_;
  Stage stage_;
  detail::byte_range of_a_;
  detail::byte_range of_b_;
  detail::byte_range of_c_;
  typename backend::small_gemm_plan plan_{};
};

/// Checks and plans `gemm` with these arguments, and reads no element. The result multiplies any
/// arrays that are laid out as these are: `product(a.data(), b.data(), c.data())`.
template <class Matmul = as_stored, class Exec, class A, class B, class C, class Epilogue = axpby,
          class Rounding = nearest_even, class Overflow = no_saturate>
auto prepare_gemm(const Exec& exec, const array_view<A, 2>& a, const array_view<B, 2>& b,
                  const array_view<C, 2>& c, const Epilogue& epilogue = {},
                  const Rounding& rounding = {}, Overflow overflow = {}) {
  detail::check_element_types<C, A, B>();
  // Preparing draws no noise. Each call checks the rounding and draws its own.
  Rounding placeholder = rounding;
  if constexpr (std::same_as<Rounding, stochastic>) placeholder.index = 0;
  auto stage = detail::checked_gemm(exec, a, b, c, epilogue, placeholder, overflow);
  stage.rounding = rounding;
  return prepared_gemm<Matmul, Exec, std::remove_const_t<A>, std::remove_const_t<B>, C,
                       decltype(stage)>(exec, a, b, c, stage);
}

}  // namespace lowprec
