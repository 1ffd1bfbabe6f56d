// Reductions, round_to and products in double.
#include "ops/functions.hpp"

namespace bench {
namespace {

// 2^16 elements, and more than any cache holds.
std::vector<sizes> long_arrays() { return {{256, 256}, {8192, 4096}}; }

template <class Sum, class T>
passes reductions(arrays& make, const sizes& s) {
  const auto x = make.first<T>(s[0], s[1]);
  const auto y = make.second<T>(s[0], s[1]);
  return {{[=] { keep(lp::sum<Sum>(cpu, x)); }, touching(x)},
          {[=] { keep(lp::dot<Sum>(cpu, x, y)); }, touching(x, y)},
          {[=] { keep(lp::norm<Sum>(cpu, x)); }, touching(x)}};
}

template <class... T>
void enter_reductions() {
  (enter_passes({"sum", "dot", "norm"}, long_arrays(), type_name<T>(), reductions<float, T>), ...);
  (enter_passes({"sum double", "dot double", "norm double"}, long_arrays(), type_name<T>(),
                reductions<double, T>),
   ...);
}

template <class Wide, int ExponentBits, int MantissaBits>
passes roundings(arrays& make, const sizes& s) {
  const auto x = make.first<Wide>(s[0], s[1]);
  const auto y = make.zeros<Wide>(s[0], s[1]);
  const lp::runtime_format format{ExponentBits, MantissaBits};
  return {{[=] { lp::round_to(cpu, x, y, format); }, touching(x, y)},
          {[=] { lp::round_to(cpu, x, y, format, lp::stochastic{}); }, touching(x, y)}};
}

template <class T>
passes residuals(arrays& make, const sizes& s) {
  const auto a = make.first<T>(s[0], s[1]);
  const auto x = make.second<double>(s[1]);
  const auto y = make.zeros<double>(s[0]);
  return {{[=] { lp::gemm(cpu, a, x, y); }, touching(a, x, y)},
          {[=] { lp::gemm(cpu, y, a, x); }, touching(a, x, y)}};
}

passes product_in_double(arrays& make, const sizes& s) {
  const auto a = make.first<double>(s[0], s[2]);
  const auto b = make.second<double>(s[2], s[1]);
  const auto c = make.zeros<double>(s[0], s[1]);
  return {{[=] { lp::gemm(cpu, a, b, c); },
           with_flops(2.0 * static_cast<double>(s[0] * s[1] * s[2]), touching(a, b, c))}};
}

const entries numerics_entries([] {
  enter_reductions<float, lp::half, lp::bfloat16>();
  enter_passes({"sum double", "dot double", "norm double"}, long_arrays(), "fp64",
               reductions<double, double>);

  // Normal deviates are all normal in e5m10, seldom subnormal in e4m3, and mostly so in e2m1.
  const std::vector<std::string> names = {"round_to", "round_to stochastic"};
  enter_passes(names, long_arrays(), "fp64-to-e5m10", roundings<double, 5, 10>);
  enter_passes(names, long_arrays(), "fp64-to-e4m3", roundings<double, 4, 3>);
  enter_passes(names, long_arrays(), "fp64-to-e2m1", roundings<double, 2, 1>);
  enter_passes(names, long_arrays(), "fp32-to-e5m10", roundings<float, 5, 10>);

  enter_passes({"gemm vector", "gemm vector_first"}, long_arrays(), "fp64", residuals<double>);
  enter_passes({"gemm vector", "gemm vector_first"}, long_arrays(), "fp32-into-fp64",
               residuals<float>);
  enter_passes({"gemm double"}, {{32, 32, 32}, {1024, 1024, 1024}}, "fp64", product_in_double);
});

}  // namespace
}  // namespace bench
