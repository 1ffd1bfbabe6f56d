#include "lowprec/core/view.hpp"

#include <array>
#include <cstdint>
#include <span>
#include <utility>
#include <vector>

#include "lowprec/core/divisor.hpp"
#include "support/arrays.hpp"

TEST_CASE("a view is row-major, and takes extents of any integer type") {
  std::array<float, 24> memory{};
  const auto a = lp::view(memory.data(), std::size_t{2}, 3U, std::int16_t{4});
  CHECK(&a(1, 2, 3) == &memory[23]);
  CHECK(&a(1, 0, 1) == &memory[13]);
  CHECK(a.is_contiguous());
  CHECK(lp::view(std::span(memory)).size() == 24);
  CHECK(&lp::view(memory, 6, 4)(5, 0) == &memory[20]);
  CHECK(&lp::reshaped(a, 4, 6)(2, 1) == &memory[13]);
}

TEST_CASE("strided and transposed views reach the same memory") {
  std::array<float, 24> memory{};
  const std::size_t c = 2;
  const auto nhwc = lp::strided(memory.data(), {1, 3, 4, c}, {24, 4, 1, 12});
  CHECK(&nhwc(0, 2, 1, 1) == &memory[21]);
  CHECK_FALSE(nhwc.is_contiguous());
  CHECK(&lp::transposed(lp::view(memory, 4, 6))(5, 1) == &memory[11]);
}

TEST_CASE("impossible views are refused") {
  std::array<float, 6> memory{};
  constexpr lp::index_t huge = lp::index_t{1} << 40;
  CHECK_REFUSED("[2, -3] has a negative extent", lp::view(memory.data(), 2, -3));
  CHECK_REFUSED("larger than any memory", lp::view(memory.data(), huge, huge));
  CHECK_REFUSED("reach past any memory", lp::strided(memory.data(), {huge}, {huge}));
  CHECK_REFUSED("null", lp::view(static_cast<float*>(nullptr), 1));
  CHECK_REFUSED("[6] does not have the size of [4, 2]", lp::view(memory, 4, 2));
  CHECK_REFUSED("not contiguous", lp::reshaped(lp::transposed(lp::view(memory, 2, 3)), 6));
}

TEST_CASE("a buffer starts at zero, moves, and grows only when it must") {
  lp::buffer<float> first(3);
  const std::array<float, 2> source = {1, 2};
  first.copy_from(source.data(), 2);
  lp::buffer<float> second = std::move(first);
  std::array<float, 3> read = {9, 9, 9};
  second.copy_to(read.data(), 3);
  CHECK(read == std::array<float, 3>{1, 2, 0});

  const float* const before = second.data();
  CHECK(second.shaped({1, 2}).data() == before);
  CHECK(second.shaped({2, 5}).size() == 10);
  CHECK(second.bytes() == 40);
  CHECK_REFUSED("11 elements, because the buffer has 10",
                second.copy_to(std::array<float, 11>{}.data(), 11));
  CHECK_REFUSED("cannot hold -1", lp::buffer<float>(-1));
}

TEST_CASE("a divisor agrees with division below 2^31") {
  test::random draw(1);
  constexpr lp::index_t most = (lp::index_t{1} << 31) - 1;
  int wrong = 0;
  for (int trial = 0; trial < 20000; ++trial) {
    const lp::index_t d = draw.between(1, most >> draw.between(0, 30));
    const lp::detail::divisor by(d);
    for (const lp::index_t n :
         {d - 1, d, most / d * d - 1, most / d * d, most, draw.between(0, most)}) {
      wrong += by.quotient(n) == n / d ? 0 : 1;
    }
  }
  CHECK(wrong == 0);
}

TEST_CASE("buffers are counted while they live") {
  const std::size_t before = lp::buffers_in_use().bytes;
  lp::reset_peak_bytes();
  {
    lp::buffer<float> grown(10);
    grown.shaped({100});
    const lp::buffer<float> moved = std::move(grown);
    CHECK(lp::buffers_in_use().bytes == before + 400);
  }
  CHECK(lp::buffers_in_use().bytes == before);
  CHECK(lp::buffers_in_use().peak_bytes == before + 440);
}
