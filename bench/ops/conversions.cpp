// Conversions between fp32 and every other type, some with doubles, and quantising to every format.
#include <limits>
#include <memory>

#include "machine.hpp"
#include "ops/functions.hpp"

namespace bench {
namespace {

// The table shows these without a filter.
bool is_in_summary(const std::string& work) {
  return work.ends_with("fp32 to bf16") || work.ends_with("fp32 to bf16, stochastic") ||
         work.ends_with("fp32 to e4m3") || work == "convert 2^25 fp32 to e4m3, stochastic" ||
         work == "convert 2^16 e4m3 to fp32";
}

void enter_conversion(const std::string& from, const std::string& to, bool is_stochastic,
                      trial (*prepare)(int64_t count)) {
  const std::string type = from + "-to-" + to + (is_stochastic ? "-stochastic" : "");
  const std::string words = " " + from + " to " + to + (is_stochastic ? ", stochastic" : "");
  for (const int power : {16, 25}) {
    const int64_t count = int64_t{1} << power;
    const std::string work = "convert 2^" + std::to_string(power) + words;
    enter({"convert", std::to_string(count), type},
          {is_in_summary(work) ? work : "ops/" + work, "convert"}, [=] { return prepare(count); });
    if (is_in_summary(work) && power >= 20)
      enter_peer({work, "memcpy"}, [=] { return copying(count * int64_t{sizeof(float)}); });
  }
}

template <class From, class To, class Rounding = lp::nearest_even>
trial conversion(int64_t count) {
  const auto make = std::make_shared<arrays>();
  const lp::array_view<const From, 1> source = make->first<From>(count);
  const auto target = std::make_shared<array<To>>(count);
  trial timed{[=] { lp::convert(cpu, source, lp::view(*target), Rounding{}); },
              touching(source, lp::view(*target)),
              {},
              make};
  // A type without a sign cannot hold the data.
  if (std::numeric_limits<From>::is_signed && std::numeric_limits<To>::is_signed) {
    timed.error = [=] {
      return relative_error(*target, [](int64_t i) { return value_at(i, operand::first); });
    };
  }
  return timed;
}

template <class... T>
void enter_conversions() {
  (enter_conversion("fp32", type_name<T>(), false, conversion<float, T>), ...);
  (enter_conversion("fp32", type_name<T>(), true, conversion<float, T, lp::stochastic>), ...);
  (enter_conversion(type_name<T>(), "fp32", false, conversion<T, float>), ...);
}

// From bfloat16 and back, under one fitted scale.
template <class T>
passes scaled_passes(arrays& make, const sizes& s) {
  const auto x = make.first<lp::bfloat16>(s[0], s[1]);
  const auto y = make.zeros<lp::bfloat16>(s[0], s[1]);
  const auto narrow = lp::scaled(make.zeros<T>(s[0], s[1]), make.zeros<float>(1));
  return {{[=] { lp::quantize(cpu, x, narrow); }, touching(x, narrow.values)},
          {[=] { lp::dequantize(cpu, narrow, y); }, touching(y, narrow.values)}};
}

template <class Format>
passes block_passes(arrays& make, const sizes& s) {
  const auto x = make.first<lp::bfloat16>(s[0], s[1]);
  const auto y = make.zeros<lp::bfloat16>(s[0], s[1]);
  auto* const blocks = make.own<lp::block_matrix<Format>>(s[0], s[1]);
  cost of_call = touching(x);
  of_call.bytes += static_cast<int64_t>(blocks->bytes());
  return {{[=] { lp::quantize(cpu, x, blocks->view()); }, of_call},
          {[=] { lp::dequantize(cpu, blocks->view(), y); }, of_call}};
}

// One side of gemm<block_int8>: a layer's weights.
passes int8_operand_passes(arrays& make, const sizes& s) {
  const auto weights = lp::transposed(make.first<lp::bfloat16>(s[0], s[1]));
  auto* const quantized = make.own<lp::int8_operand<lp::bfloat16>>(lp::gemm_side::b);
  lp::quantize(cpu, weights, *quantized);
  cost of_call = touching(weights);
  of_call.bytes += static_cast<int64_t>(quantized->bytes());
  return {{[=] { lp::quantize(cpu, weights, *quantized); }, of_call}};
}

const entries conversion_entries([] {
  enter_conversions<lp::bfloat16, lp::half, lp::tfloat32, lp::float8_e4m3fn, lp::float8_e5m2,
                    lp::float8_e4m3fnuz, lp::float8_e5m2fnuz, lp::float8_e8m0fnu, lp::float6_e2m3fn,
                    lp::float6_e3m2fn, lp::float4_e2m1fn>();

  enter_conversion("fp64", "fp32", false, conversion<double, float>);
  enter_conversion("fp64", "fp16", false, conversion<double, lp::half>);
  enter_conversion("fp64", "fp16", true, conversion<double, lp::half, lp::stochastic>);
  enter_conversion("fp64", "bf16", false, conversion<double, lp::bfloat16>);
  enter_conversion("fp64", "e4m3", false, conversion<double, lp::float8_e4m3fn>);
  enter_conversion("fp16", "fp64", false, conversion<lp::half, double>);

  const auto enter_format = [](const std::string& format, setup_function setup) {
    enter_passes({"quantize", "dequantize"}, matrices(), format, setup);
  };
  enter_format("e4m3", scaled_passes<lp::float8_e4m3fn>);
  enter_format("e5m2", scaled_passes<lp::float8_e5m2>);
  enter_format("mxfp8", block_passes<lp::mx_blocks<lp::float8_e4m3fn>>);
  enter_format("mxfp6", block_passes<lp::mx_blocks<lp::float6_e2m3fn>>);
  enter_format("mxfp4", block_passes<lp::mx_blocks<lp::float4_e2m1fn>>);
  enter_format("nvfp4", block_passes<lp::nvfp4_blocks>);
  enter_format("int8-blocks", block_passes<lp::int8_blocks>);
  enter_format("fp8-blocks", block_passes<lp::fp8_blocks>);
  enter_passes({"quantize"}, matrices(), "int8-operand", int8_operand_passes);
});

}  // namespace
}  // namespace bench
