// The model's fragments and attention's, against CuTe's, which NVIDIA's own kernels are built on.
#include <doctest/doctest.h>

#include <cute/tensor.hpp>
// These need the one above.
#include <cute/atom/copy_traits_sm75.hpp>
#include <cute/atom/mma_traits_sm80.hpp>
#include <cute/atom/mma_traits_sm90_gmma.hpp>

#include "cuda/model/fragments.hpp"
#include "lowprec/cuda/product/fragment_layout.hpp"

TEST_CASE_TEMPLATE("mma's fragments lie as in CuTe", Operation, cute::SM80_16x8x16_F32F16F16F32_TN,
                   cute::SM80_16x8x16_F32BF16BF16F32_TN) {
  // It numbers A and C by column, and B as its transpose by column.
  using traits = cute::MMA_Traits<Operation>;
  for (int lane = 0; lane < 32; ++lane) {
    for (int i = 0; i < 8; ++i) {
      CHECK(typename traits::ALayout{}(lane, i) ==
            model::in_a(lane, i).row + 16 * model::in_a(lane, i).column);
    }
    for (int i = 0; i < 4; ++i) {
      CHECK(typename traits::BLayout{}(lane, i) ==
            model::in_b(lane, i).column + 8 * model::in_b(lane, i).row);
      CHECK(typename traits::CLayout{}(lane, i) ==
            model::in_c(lane, i).row + 16 * model::in_c(lane, i).column);
    }
  }
}

TEST_CASE("wgmma's sums and swizzled operands lie as in CuTe") {
  namespace gmma = cute::SM90::GMMA;
  int wrong = 0;
  for (int thread = 0; thread < 128; ++thread) {
    for (int i = 0; i < 64; ++i) {
      const model::position own = model::in_warpgroup_sums(thread, i);
      wrong += gmma::CLayout_64x128{}(thread, i) == own.row + 64 * own.column ? 0 : 1;
    }
  }
  // 128 lines by 64 steps, in which the steps of each atom's lines come first.
  const auto check = [&](auto atom, bool is_transposed) {
    const auto tile = cute::tile_to_shape(atom, cute::Shape<cute::_128, cute::_64>{},
                                          cute::Step<cute::_2, cute::_1>{});
    for (int line = 0; line < 128; ++line) {
      for (int k = 0; k < 64; ++k) {
        const model::described_layout ours{k / 16 * (is_transposed ? 2048 : 32), 8192, 1024,
                                           is_transposed};
        wrong +=
            tile.layout_a()(2 * tile.layout_b()(line, k)) == ours.address(line, k % 16) ? 0 : 1;
      }
    }
  };
  check(gmma::Layout_K_SW128_Atom<cute::half_t>{}, false);
  check(gmma::Layout_MN_SW128_Atom<cute::half_t>{}, true);
  CHECK(wrong == 0);
}

TEST_CASE_TEMPLATE("ldmatrix moves elements as in CuTe", Operation, cute::SM75_U32x4_LDSM_N,
                   cute::SM75_U16x8_LDSM_T) {
  // Both layouts take a lane and one of its bits to a bit of the four matrices.
  using traits = cute::Copy_Traits<Operation>;
  for (int lane = 0; lane < 32; ++lane) {
    for (int i = 0; i < 8; ++i) {
      const auto from =
          model::in_loaded_rows(lane, i, std::is_same_v<Operation, cute::SM75_U16x8_LDSM_T>);
      CHECK(typename traits::DstLayout{}(lane, 16 * i) ==
            typename traits::SrcLayout{}(from.row, 16 * from.column));
    }
  }
}

TEST_CASE("attention's sums, and the operands that it makes and loads, lie as in CuTe") {
  namespace ours = lowprec::detail::cuda;
  using mma = cute::MMA_Traits<cute::SM80_16x8x16_F32BF16BF16F32_TN>;
  // The row and the column in shared memory of an element that ldmatrix gives a lane.
  const auto loaded = [](auto copy, int lane, int i, bool is_transpose) {
    const int element = typename cute::Copy_Traits<decltype(copy)>::DstLayout{}(lane, 16 * i) / 16;
    const auto [down, across] = ours::quarter_of(element / 64, is_transpose);
    return model::position{8 * down + element / 8 % 8, 8 * across + element % 8};
  };
  for (int lane = 0; lane < 32; ++lane) {
    for (int n = 0; n < 4; ++n) {
      CHECK(mma::CLayout{}(lane, ours::register_of(n / 2, n % 2)) ==
            ours::row_of(lane, n / 2) + 16 * ours::column_of(lane, n % 2));
    }
    for (int n = 0; n < 8; ++n) {
      const auto [down, across] = ours::quarter_of(n / 2);
      CHECK(mma::ALayout{}(lane, n) ==
            ours::row_of(lane, down) + 16 * ours::column_of(lane, 2 * across + n % 2));
      const model::position query = loaded(cute::SM75_U32x4_LDSM_N{}, lane, n, false);
      CHECK(mma::ALayout{}(lane, n) == query.row + 16 * query.column);
      // The last two registers are the next eight columns of the product.
      const model::position key = loaded(cute::SM75_U32x4_LDSM_N{}, lane, n, true);
      CHECK(mma::BLayout{}(lane, n % 4) == key.row - n / 4 * 8 + 8 * key.column);
      const model::position value = loaded(cute::SM75_U16x8_LDSM_T{}, lane, n, false);
      CHECK(mma::BLayout{}(lane, n % 4) == value.column - n / 4 * 8 + 8 * value.row);
    }
  }
}
