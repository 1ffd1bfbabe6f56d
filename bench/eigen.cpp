// Eigen's GEMM. It chooses its instructions when it is compiled, so this file has -march=native.
#include <Eigen/Core>

#include "shapes.hpp"

namespace bench {
namespace {

template <int OrderOfA, int OrderOfB>
void multiply(const gemm_shape& s, const float* a, const float* b,
              float* c) {  // NOLINT(readability-non-const-parameter)
  using Eigen::Dynamic, Eigen::Map, Eigen::Matrix;
  Map<Matrix<float, Dynamic, Dynamic, Eigen::RowMajor>>(c, s.m, s.n).noalias() =
      Map<const Matrix<float, Dynamic, Dynamic, OrderOfA>>(a, s.m, s.k) *
      Map<const Matrix<float, Dynamic, Dynamic, OrderOfB>>(b, s.k, s.n);
}

const entries eigen_entries([](const gemm_shape& s) {
  if (s.a_is_transposed) return;  // each form takes seconds to compile
  enter_peer({s.name, "Eigen fp32"}, [s] {
    const auto form = s.b_is_transposed ? multiply<Eigen::RowMajor, Eigen::ColMajor>
                                        : multiply<Eigen::RowMajor, Eigen::RowMajor>;
    return trial{
        [s, form, a = gaussian<float>(s.m * s.k), b = gaussian<float>(s.k * s.n, operand::second),
         c = gaussian<float>(s.m * s.n)]() mutable { form(s, a.data(), b.data(), c.data()); }};
  });
});

}  // namespace
}  // namespace bench
