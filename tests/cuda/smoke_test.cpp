// The quickest sign that a GPU runs our code: each primitive of device.cuh alone, and then one
// kernel of each kind.
#include <cstdint>
#include <numeric>
#include <vector>

#include "cuda/aligned.hpp"
#include "cuda/captured.hpp"
#include "cuda/model/fragments.hpp"
#include "lowprec/train/optimizer/optimizer.hpp"

namespace {

namespace device = lp::detail::cuda::device;

// Runs `work(lane)` on one warp, with a kilobyte of shared memory.
template <class Work>
struct on_a_warp {
  static constexpr int max_threads = 32;
  static constexpr int min_resident_blocks = 1;
  Work work;

  LOWPREC_DETAIL_DEVICE void operator()() const { work(device::thread()); }

  void run() const {
    lp::detail::backend<lp::gpu>::context_of(test::exec()).launch(1, max_threads, 1024, *this);
    test::exec().wait();
  }
};

struct exchange {
  std::uint32_t* results;  // for each lane, and then the largest and the sum
  std::int64_t* total;

  LOWPREC_DETAIL_DEVICE void operator()(int lane) const {
    const auto own = static_cast<std::uint32_t>(lane * lane);
    results[lane] = device::shuffle(own, 31 - lane);
    device::atomic_max(results + 32, own);
    device::atomic_add(total, -lane);
    const std::uint32_t sum = device::warp_reduce(own, lp::detail::plus{});
    if (lane == 0) results[33] = sum;
  }
};

// Each lane takes 2 to the power of its neighbour's number, and packs that with a third.
struct exponentiate_and_pack {
  std::uint32_t* pairs;  // of half and of bfloat16, for each lane

  LOWPREC_DETAIL_DEVICE void operator()(lp::index_t lane) const {
    if constexpr (device::is_ampere_or_later) {
      const float power = device::exp2(device::shuffle_xor(static_cast<float>(lane - 20), 1));
      pairs[2 * lane] = device::pack<lp::half>(power, 1 / 3.0F);
      pairs[2 * lane + 1] = device::pack<lp::bfloat16>(power, 1 / 3.0F);
    }
  }
};

// Each lane copies five words, or zeros in every third lane, and reads its neighbour's.
struct copy_through_shared {
  const std::uint32_t* source;
  std::uint32_t* target;

  LOWPREC_DETAIL_DEVICE void operator()(lp::index_t lane) const {
    if constexpr (device::is_ampere_or_later) {
      auto* const shared = reinterpret_cast<std::uint32_t*>(device::shared_memory());
      device::copy_async<16>(shared + 8 * lane, source + 8 * lane, lane % 3 != 0);
      device::copy_async<4>(shared + 8 * lane + 4, source + 8 * lane + 4, lane % 3 != 0);
      device::commit_copies();
      device::wait_for_copies<0>();
      device::barrier();
      for (lp::index_t i = 8 * (lane ^ 1); i < 8 * (lane ^ 1) + 5; ++i) target[i] = shared[i];
    }
  }
};

// Element i of the four matrices holds the number i.
template <bool Transposed>
struct load_numbered {
  std::uint32_t* fragments;

  LOWPREC_DETAIL_DEVICE void operator()(lp::index_t lane) const {
    auto* const shared = reinterpret_cast<std::uint16_t*>(device::shared_memory());
    for (lp::index_t i = 8 * lane; i < 8 * lane + 8; ++i) shared[i] = static_cast<std::uint16_t>(i);
    device::barrier();
    std::uint32_t own[4];
    device::load_matrices<Transposed>(own, shared + 8 * lane);
    for (int i = 0; i < 4; ++i) fragments[4 * lane + i] = own[i];
  }
};

template <class T>
struct multiply_fragments {
  const std::uint32_t* operands;  // four words of A and two of B, for each lane
  float* sums;

  LOWPREC_DETAIL_DEVICE void operator()(lp::index_t lane) const {
    if constexpr (device::is_ampere_or_later) {
      const std::uint32_t* const own = operands + 6 * lane;
      const std::uint32_t a[4] = {own[0], own[1], own[2], own[3]};
      float c[4] = {1, 1, 1, 1};
      device::mma<T>(c, a, own[4], own[5]);
      for (int i = 0; i < 4; ++i) sums[4 * lane + i] = c[i];
    }
  }
};

template <bool Transposed>
void check_ldmatrix() {
  test::vector<std::uint32_t> fragments(128);
  on_a_warp<load_numbered<Transposed>>{{fragments.data()}}.run();
  test::vector<std::uint32_t> expected;
  for (std::uint32_t i = 0; i < 128; ++i) {
    const std::uint32_t row = i / 16;
    const std::uint32_t column = i / 4 % 4 * 2;
    const std::uint32_t first = i % 4 * 64 + (Transposed ? column * 8 + row : row * 8 + column);
    expected.push_back(first | (first + (Transposed ? 8 : 1)) << 16U);
  }
  CHECK(fragments == expected);
}

template <class T>
void check_mma() {
  const auto of_a = [](int row, int k) { return (row * 5 + k * 3) % 11 - 5; };
  const auto of_b = [](int k, int column) { return (k * 7 + column) % 13 - 6; };
  test::vector<std::uint32_t> operands;
  test::vector<float> expected;
  for (int lane = 0; lane < 32; ++lane) {
    for (int i = 0; i < 12; ++i) {
      const auto at = i < 8 ? model::in_a(lane, i) : model::in_b(lane, i - 8);
      const T value(i < 8 ? of_a(at.row, at.column) : of_b(at.row, at.column));
      if (i % 2 == 0) operands.push_back(0);
      operands.back() |= std::uint32_t{value.bits()} << i % 2 * 16;
    }
    for (int i = 0; i < 4; ++i) {
      int sum = 1;
      for (int k = 0; k < 16; ++k)
        sum += of_a(model::in_c(lane, i).row, k) * of_b(k, model::in_c(lane, i).column);
      expected.push_back(static_cast<float>(sum));
    }
  }
  test::vector<float> sums(expected.size());
  on_a_warp<multiply_fragments<T>>{{operands.data(), sums.data()}}.run();
  CHECK(sums == expected);
}

template <class T>
void check_conversion(const test::vector<float>& source, const auto& rounding, auto overflow) {
  test::vector<T> rounded(source.size());
  // Unchecked, which spares the kernel for strides.
  lp::detail::transform_arrays(test::exec(), std::ssize(source), lp::detail::identity{}, rounding,
                               overflow, rounded.data(), source.data());
  std::vector<T> expected;
  for (const float x : source) {
    auto own = rounding;
    if constexpr (requires { own.index; }) own.index = expected.size();
    expected.push_back(lp::cast<T>(x, own, overflow));
  }
  CHECK(test::same_numbers(rounded, expected));
}

}  // namespace

TEST_CASE("smoke: shuffles, atomics and a warp's sum") {
  test::vector<std::uint32_t> results(34);
  test::vector<std::int64_t> total(1);
  on_a_warp<exchange>{{results.data(), total.data()}}.run();
  CHECK(results[1] == 900);
  CHECK(results[32] == 961);
  CHECK(results[33] == 10416);
  CHECK(total[0] == -496);
}

TEST_CASE("smoke: ex2, and two floats rounded into one register") {
  test::vector<std::uint32_t> pairs(64);
  on_a_warp<exponentiate_and_pack>{{pairs.data()}}.run();
  test::vector<std::uint32_t> expected;
  for (int lane = 0; lane < 32; ++lane) {
    const float power = std::ldexp(1.0F, (lane ^ 1) - 20);
    expected.push_back(0x35550000U | lp::half(power).bits());
    expected.push_back(0x3eab0000U | lp::bfloat16(power).bits());
  }
  CHECK(pairs == expected);
}

TEST_CASE("smoke: cp.async copies, or writes zeros") {
  test::vector<std::uint32_t> source(256);
  std::iota(source.begin(), source.end(), 1);
  test::vector<std::uint32_t> target(256, 7);
  on_a_warp<copy_through_shared>{{source.data(), target.data()}}.run();
  for (std::size_t i = 0; i < 256; ++i)
    source[i] = i % 8 > 4 ? 7 : (i / 8 % 3 == 0 ? 0 : source[i]);
  CHECK(target == source);
}

TEST_CASE("smoke: ldmatrix and mma lay out their fragments as the model does") {
  check_ldmatrix<false>();
  check_ldmatrix<true>();
  check_mma<lp::half>();
  check_mma<lp::bfloat16>();
}

TEST_CASE("smoke: the conversions in hardware, and stochastic rounding") {
  test::random draw(65);
  auto source = draw.values<float>(1003);
  for (float& each : source) each = std::ldexp(each, static_cast<int>(draw.between(-28, 20)));
  source[0] = test::infinity, source[1] = test::nan;
  check_conversion<lp::half>(source, lp::nearest_even{}, lp::no_saturate{});
  check_conversion<lp::bfloat16>(source, lp::nearest_even{}, lp::no_saturate{});
  check_conversion<lp::float8_e4m3fn>(source, lp::nearest_even{}, lp::saturate{});
  check_conversion<lp::float8_e5m2>(source, lp::nearest_even{}, lp::saturate{});
  check_conversion<lp::bfloat16>(source, lp::stochastic{.seed = 1, .step = 0}, lp::no_saturate{});
}

TEST_CASE("smoke: the small tile, a split sum, the large tile and cuBLASLt") {
  test::try_aligned_gemm<lp::bfloat16, float>(test::exec(), 9, 17, 33, 0);
  test::try_aligned_gemm<lp::bfloat16, float>(test::exec(), 16, 16, 1024, 1);
  test::try_aligned_gemm<lp::bfloat16, float>(test::exec(), test::busy_side, test::busy_side, 72,
                                              2);
  CHECK(test::products_on_cublaslt([] {
          test::try_aligned_gemm<lp::bfloat16, float>(test::exec(), test::busy_side,
                                                      test::busy_side, 256, 2);
        }) == 1);
}

TEST_CASE("smoke: fp8 on cuBLASLt") { test::try_fp8_gemm(144, 144, 259, 1); }

TEST_CASE("smoke: a convolution") {
  const auto ones = test::filled<lp::bfloat16>(72, 1);
  auto y = test::filled<float>(9, 0);
  lp::conv2d(test::exec(), lp::view(ones, 1, 3, 3, 8), lp::view(ones, 1, 3, 3, 8),
             lp::view(y, 1, 3, 3, 1), {.padding = {1, 1}});
  CHECK(y == test::vector<float>{32, 48, 32, 48, 72, 48, 32, 48, 32});
}

TEST_CASE("smoke: an optimizer's step, replayed as a graph") {
  auto w = test::filled<lp::bfloat16>(9000, 1);
  const auto g = test::filled<lp::bfloat16>(9000, 1);
  lp::optimizer<lp::mixed_bf16, lp::sgd, lp::gpu> opt({.lr = 0.25F}, {}, lp::gpu(test::stream()));
  opt.add("w", lp::view(w), lp::view(g));
  opt.step();
  test::captured([&] { opt.step(); }).replay();
  CHECK(opt.steps() == 2);
  CHECK(test::same_numbers(w, test::filled<lp::bfloat16>(9000, 0.5F)));
}
