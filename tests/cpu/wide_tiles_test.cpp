// The model of AMX beside AVX-512, so with the shapes and the packers that hardware gets.
#include "support/amx_model.hpp"

TEST_CASE("tiles of 16 columns agree with doubles") {
  test::try_tile_units<lp::detail::cpu::avx512, lp::detail::cpu::avx512_vdpbf16ps>();
}
