// The compiler's own 16-bit types, where it has them.
#include <array>
#include <bit>
#include <vector>

#if __has_include(<mdspan>)
#include <mdspan>
#endif
#if __has_include(<stdfloat>)
#include <stdfloat>
#endif

#include "lowprec/core/view.hpp"
#include "support/formats.hpp"
#include "support/mdspan.hpp"

namespace {

template <class Ours, class Theirs>
void check_twins() {
  int wrong = 0;
  for (const Ours x : test::values_to_try<Ours>(65536)) {
    const auto theirs = static_cast<Theirs>(x);
    const Ours back = theirs;
    wrong +=
        test::same_number(back, x) && back.bits() == std::bit_cast<std::uint16_t>(theirs) ? 0 : 1;
    wrong += test::same_number(lp::float8_e5m2(theirs), lp::cast<lp::float8_e5m2>(x)) ? 0 : 1;
    const float between = x * 1.001F;
    wrong += test::same_number<Ours>(Ours(between), static_cast<Theirs>(between)) ? 0 : 1;
  }
  CHECK(wrong == 0);

  const lp::rounded<Ours> one = static_cast<Theirs>(1);
  Ours two = one.value();
  two += static_cast<Theirs>(1);
  CHECK(two == 2);

  std::vector<Theirs> memory(6);
  lp::view(memory, 2, 3)(1, 2) = Ours(1.5);
  CHECK(static_cast<float>(memory[5]) == 1.5F);
}

}  // namespace

#if defined(__FLT16_MAX__)
TEST_CASE("_Float16 is half") { __extension__ check_twins<lp::half, _Float16>(); }
#endif

#if defined(__STDCPP_BFLOAT16_T__)
TEST_CASE("std::bfloat16_t is bfloat16") { check_twins<lp::bfloat16, std::bfloat16_t>(); }
#endif

// A type of a library that knows nothing of ours, and has no arithmetic.
struct raw_bfloat16 {
  std::uint16_t bits;
};

template <>
struct lowprec::native_type<raw_bfloat16> {
  using type = lp::bfloat16;
};

TEST_CASE("a type that is declared to have our bits converts, and has views") {
  const raw_bfloat16 values[] = {{0x3fc0}, {0xc000}};
  const lp::array_view<const lp::bfloat16, 1> view = lp::view(values, 2);
  CHECK((view.data() == static_cast<const void*>(values) && lp::bfloat16(values[1]) == -2.0F));
  CHECK(lp::cast<lp::half>(values[0]) == 1.5F);
}

#if defined(__cpp_lib_mdspan)
TEST_CASE("std::mdspan is a view, in each layout") {
  using extents = std::dextents<std::size_t, 2>;
  lp::half memory[24]{};
  test::check_view_of(std::mdspan<const lp::half, std::extents<int, 2, 3>>(memory));
  test::check_view_of(std::mdspan<lp::half, extents, std::layout_left>(memory, 2, 3));
  test::check_view_of(std::mdspan<lp::half, extents, std::layout_stride>(
      memory, {extents(2, 3), std::array<std::size_t, 2>{12, 2}}));
}
#else
TEST_CASE("std::mdspan is a view, in each layout" * doctest::skip()) {}
#endif
