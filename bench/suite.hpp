// How a contender enters the suite, and the data that all of them share.
#pragma once

#include <cmath>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <new>
#include <string>
#include <utility>
#include <vector>

#include "lowprec/numbers.hpp"

namespace bench {

using std::int64_t;

// The call to time, which is empty if the contender cannot do this work, and optionally the
// relative error of its result.
struct trial {
  std::function<void()> call;
  std::function<double()> error;

  trial(std::function<void()> timed = {}, std::function<double()> checked = {})
      : call(std::move(timed)), error(std::move(checked)) {}
};

// `prepare` sets up the data. `flops` is 0 where it means nothing.
void enter(const std::string& work, const std::string& contender, double flops,
           const std::function<trial()>& prepare);

// For `--plans`. `plan` returns the text of a `lowprec::product_plan`.
void enter_plan(const std::string& work, const std::string& contender,
                const std::function<std::string()>& plan);

// Has main call a function that enters some contenders: once, or for each shape that is asked for.
struct gemm_shape;
struct conv_shape;
struct entries {
  explicit entries(void (*enter_all)()) noexcept;
  explicit entries(void (*enter_all)(const gemm_shape&)) noexcept;
  explicit entries(void (*enter_all)(const conv_shape&)) noexcept;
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
    const double error = double{float{result.begin()[index]}} - expected;
    of_errors += error * error;
    of_values += expected * expected;
  }
  return of_values > 0 ? std::sqrt(of_errors / of_values) : 0;
}

template <class T>
std::string type_name() {
  if constexpr (std::is_same_v<T, float>) return "fp32";
  if constexpr (std::is_same_v<T, lowprec::half>) return "fp16";
  return std::is_same_v<T, lowprec::bfloat16> ? "bf16" : "e4m3";
}

}  // namespace bench
