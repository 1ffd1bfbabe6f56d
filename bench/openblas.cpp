#include <cblas.h>

#include "shapes.hpp"

namespace bench {
namespace {

const entries openblas_entries([](const gemm_shape& s) {
  enter_peer({s.name, "OpenBLAS fp32"}, [s] {
    return trial{[s, a = gaussian<float>(s.m * s.k),
                  b = gaussian<float>(s.k * s.n, operand::second),
                  c = gaussian<float>(s.m * s.n)]() mutable {
      const auto m = static_cast<blasint>(s.m);
      const auto n = static_cast<blasint>(s.n);
      const auto k = static_cast<blasint>(s.k);
      const auto as = [](bool is_transposed) { return is_transposed ? CblasTrans : CblasNoTrans; };
      const blasint a_stride = s.a_is_transposed ? m : k;
      const blasint b_stride = s.b_is_transposed ? k : n;
      if (m == 1) {
        cblas_sgemv(CblasRowMajor, as(!s.b_is_transposed), n * k / b_stride, b_stride, 1, b.data(),
                    b_stride, a.data(), 1, 0, c.data(), 1);
      } else if (n == 1) {
        cblas_sgemv(CblasRowMajor, as(s.a_is_transposed), m * k / a_stride, a_stride, 1, a.data(),
                    a_stride, b.data(), 1, 0, c.data(), 1);
      } else {
        cblas_sgemm(CblasRowMajor, as(s.a_is_transposed), as(s.b_is_transposed), m, n, k, 1,
                    a.data(), a_stride, b.data(), b_stride, 0, c.data(), n);
      }
    }};
  });
});

}  // namespace
}  // namespace bench
