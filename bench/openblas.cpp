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

const entries openblas_in_double([] {
  for (const blasint size : {32, 1024}) {
    enter_peer({"ops/gemm double " + shape_text({size, size, size}), "OpenBLAS fp64"}, [size] {
      const int64_t count = int64_t{size} * size;
      return trial{[size, a = gaussian<double>(count), b = gaussian<double>(count, operand::second),
                    c = gaussian<double>(count)]() mutable {
        cblas_dgemm(CblasRowMajor, CblasNoTrans, CblasNoTrans, size, size, size, 1, a.data(), size,
                    b.data(), size, 0, c.data(), size);
      }};
    });
  }
  for (const auto& [m, n] : {std::pair<blasint, blasint>{256, 256}, {8192, 4096}}) {
    enter_peer({"ops/gemm vector " + shape_text({m, n}), "OpenBLAS fp64"}, [m = m, n = n] {
      return trial{[m, n, a = gaussian<double>(int64_t{m} * n),
                    x = gaussian<double>(n, operand::second), y = gaussian<double>(m)]() mutable {
        cblas_dgemv(CblasRowMajor, CblasNoTrans, m, n, 1, a.data(), n, x.data(), 1, 0, y.data(), 1);
      }};
    });
  }
});

}  // namespace
}  // namespace bench
