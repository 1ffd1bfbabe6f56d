// Plain loops over single values, with our types and with Eigen's.
#pragma once

#include <Eigen/Core>

#include "suite.hpp"

namespace bench {

// Each file that is compiled under other flags has its own `Flags`, and so its own loops.
template <class Flags>
class scalar_loops {
 public:
  static void enter_all() {
    enter_type<lp::half, Eigen::half>();
    enter_type<lp::bfloat16, Eigen::bfloat16>();
  }

 private:
  static constexpr int64_t side = 66;
  static constexpr int64_t count = side * side;

  template <class T>
  [[gnu::noinline]] static void axpy(const T* x, const T* y, T* z, int64_t length) {
    const T a = y[0];
    for (int64_t i = 0; i < length * length; ++i) z[i] = a * x[i] + y[i];
  }

  template <class T>
  [[gnu::noinline]] static void dot(const T* x, const T* y, T* z, int64_t length) {
    T sum(0);
    for (int64_t i = 0; i < length * length; ++i) sum += x[i] * y[i];
    *z = sum;
  }

  // A step of the heat equation.
  template <class T>
  [[gnu::noinline]] static void stencil(const T* u, const T* rates, T* next, int64_t length) {
    const T rate = rates[0];
    for (int64_t row = 1; row < length - 1; ++row) {
      for (int64_t i = row * length + 1; i < (row + 1) * length - 1; ++i)
        next[i] = u[i] + rate * (u[i - 1] + u[i + 1] + u[i - length] + u[i + length] - T(4) * u[i]);
    }
  }

  template <class T>
  using loop = void (*)(const T*, const T*, T*, int64_t);

  template <class T>
  static std::function<trial()> timing(loop<T> run) {
    return [run] {
      return trial{[run, x = gaussian<T>(count), y = gaussian<T>(count, operand::second),
                    z = gaussian<T>(count)]() mutable { run(x.data(), y.data(), z.data(), side); },
                   {.bytes = 3 * count * int64_t{sizeof(T)}, .elements = count}};
    };
  }

  template <class T, class Eigens>
  static void enter_type() {
    const std::string type = type_name<T>() + ", " + Flags::name;
    const auto enter_ours = [&]<class Number>(const std::string& name, const std::string& kind,
                                              loop<Number> run) {
      enter({"scalar " + name, std::to_string(count),
             type_name<T>() + "-" + kind + "-" + Flags::name},
            {"scalar " + name + ", " + type, kind}, timing(run));
    };
    enter_ours("axpy", "plain", axpy<T>);
    enter_ours("dot", "plain", dot<T>);
    enter_ours("stencil", "plain", stencil<T>);
    enter_ours("stencil", "rounded", stencil<lp::rounded<T>>);
    enter_ours("stencil", "stochastic", stencil<lp::rounded<T, lp::stochastic>>);
    enter_peer({"scalar axpy, " + type, "Eigen"}, timing(axpy<Eigens>));
    enter_peer({"scalar dot, " + type, "Eigen"}, timing(dot<Eigens>));
    enter_peer({"scalar stencil, " + type, "Eigen"}, timing(stencil<Eigens>));
  }
};

}  // namespace bench
