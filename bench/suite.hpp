// How a case enters the suite, and the data that all cases share. Two programs run the cases:
// micro.cpp under Google Benchmark, and turns.cpp in turns with the peers.
#pragma once

#include <cmath>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <new>
#include <string>
#include <vector>

#include "lowprec/numbers.hpp"

namespace bench {

namespace lp = lowprec;
using std::int64_t;

// What one call does.
struct cost {
  int64_t bytes = 0;     // It counts an array once if it is read, and once if it is written.
  int64_t elements = 0;  // A whole training step counts its images or tokens.
  double flops = 0;      // Only products have a count of these.
};

// A case whose data is ready.
struct trial {
  std::function<void()> call = {};  // It is empty if a peer cannot do this work.
  cost of_call = {};
  std::function<double()> error = {};  // The result's relative error, where it is known.
  std::shared_ptr<void> data = {};     // The memory behind the views that `call` holds.
};

// Google Benchmark shows "function/input/type", with a slash for each space too.
struct case_name {
  std::string function;
  std::string input;
  std::string type;
};

// The table compares the contenders that have the same work. It leaves out a work whose name
// starts with "ops/" or "train/", unless a filter asks for it.
struct table_row {
  std::string work;
  std::string contender;
};

// `prepare` sets up the data, so a case costs nothing until it runs.
void enter(const case_name& name, const table_row& row, const std::function<trial()>& prepare);

// Only the table runs the peers.
void enter_peer(const table_row& row, const std::function<trial()>& prepare);

// For `--plan`. `plan` returns the text of a `lowprec::product_plan`.
void enter_plan(const table_row& row, const std::function<std::string()>& plan);

// Such as "32x256".
std::string shape_text(const std::vector<int64_t>& extents);

// Registers a function that enters some cases. It is called once, or once for each product.
struct gemm_shape;
struct conv_shape;
struct entries {
  explicit entries(void (*enter_some)()) noexcept;
  explicit entries(void (*enter_some)(const gemm_shape&)) noexcept;
  explicit entries(void (*enter_some)(const conv_shape&)) noexcept;
};

// On cache lines, as every peer's own arrays are.
template <class T>
struct aligned {
  using value_type = T;
  aligned() = default;
  template <class Other>
  aligned(aligned<Other> /*other*/) {}

  T* allocate(std::size_t count) {
    return static_cast<T*>(::operator new (count * sizeof(T), std::align_val_t{64}));
  }
  void deallocate(T* memory, std::size_t /*count*/) {
    ::operator delete (memory, std::align_val_t{64});
  }
  bool operator==(const aligned&) const = default;
};

template <class T>
using array = std::vector<T, aligned<T>>;

// Normal deviates, which every array repeats. A second operand takes them last first.
enum class operand { first, second };
const std::vector<float>& deviates(operand which);

inline double value_at(int64_t index, operand which) {
  return deviates(which).begin()[index % std::ssize(deviates(which))];
}

template <class T>
array<T> gaussian(int64_t count, operand which = operand::first) {
  const std::vector<float>& source = deviates(which);
  array<T> values(static_cast<std::size_t>(count));
  for (std::size_t i = 0; i < values.size(); ++i)
    values[i] = i < source.size() ? T(source[i]) : values[i - source.size()];
  return values;
}

// Over a sample of the result, against `exact(index)` from the data before it was narrowed.
template <class T>
double relative_error(const array<T>& result, const std::function<double(int64_t)>& exact) {
  double of_errors = 0;
  double of_values = 0;
  for (int64_t sample = 0; sample < 100; ++sample) {
    const int64_t index = sample * 1'000'003 % std::ssize(result);
    const double expected = exact(index);
    const double error = static_cast<double>(result.begin()[index]) - expected;
    of_errors += error * error;
    of_values += expected * expected;
  }
  return of_values > 0 ? std::sqrt(of_errors / of_values) : 0;
}

// So that the compiler takes a result for used.
template <class T>
void keep(T result) {
  asm volatile("" : : "g"(result) : "memory");
}

template <class T>
int64_t bytes_of(const array<T>& values) {
  return std::ssize(values) * int64_t{sizeof(T)};
}

// clang-format off
template <class T> std::string type_name() = delete;
template <> inline std::string type_name<double>() { return "fp64"; }
template <> inline std::string type_name<float>() { return "fp32"; }
template <> inline std::string type_name<lp::tfloat32>() { return "tf32"; }
template <> inline std::string type_name<lp::half>() { return "fp16"; }
template <> inline std::string type_name<lp::bfloat16>() { return "bf16"; }
template <> inline std::string type_name<lp::float8_e4m3fn>() { return "e4m3"; }
template <> inline std::string type_name<lp::float8_e5m2>() { return "e5m2"; }
template <> inline std::string type_name<lp::float8_e4m3fnuz>() { return "e4m3fnuz"; }
template <> inline std::string type_name<lp::float8_e5m2fnuz>() { return "e5m2fnuz"; }
template <> inline std::string type_name<lp::float8_e8m0fnu>() { return "e8m0"; }
template <> inline std::string type_name<lp::float6_e2m3fn>() { return "e2m3"; }
template <> inline std::string type_name<lp::float6_e3m2fn>() { return "e3m2"; }
template <> inline std::string type_name<lp::float4_e2m1fn>() { return "e2m1"; }
// clang-format on

}  // namespace bench
