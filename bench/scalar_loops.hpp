// Plain loops over single values, with our types and with Eigen's.
#include <Eigen/Core>

#include "suite.hpp"

namespace bench {
namespace {

constexpr int64_t point_count = 4096;

template <class T>
trial scalar_axpy() {
  return {[x = gaussian<T>(point_count), y = gaussian<T>(point_count, operand::second),
           z = gaussian<T>(point_count)]() mutable {
            const T a = y.back();
            for (std::size_t i = 0; i < x.size(); ++i) z[i] = a * x[i] + y[i];
            keep(z.data());
          },
          {.bytes = 3 * point_count * int64_t{sizeof(T)}, .elements = point_count}};
}

template <class T>
trial scalar_dot() {
  return {[x = gaussian<T>(point_count), y = gaussian<T>(point_count, operand::second)] {
            T sum(0);
            for (std::size_t i = 0; i < x.size(); ++i) sum += x[i] * y[i];
            keep(static_cast<float>(sum));
          },
          {.bytes = 2 * point_count * int64_t{sizeof(T)}, .elements = point_count}};
}

template <class Ours, class Eigens>
void enter_loops(const std::string& type) {
  const std::string input = std::to_string(point_count);
  const std::string axpy = "scalar a * x + y, " + type;
  const std::string dot = "scalar dot product, " + type;
  enter({"scalar axpy", input, type_name<Ours>()}, {axpy, "type"}, scalar_axpy<Ours>);
  enter_peer({axpy, "Eigen"}, scalar_axpy<Eigens>);
  enter({"scalar dot", input, type_name<Ours>()}, {dot, "type"}, scalar_dot<Ours>);
  enter_peer({dot, "Eigen"}, scalar_dot<Eigens>);
}

const entries scalar_entries([] {
  enter_loops<lp::half, Eigen::half>("half");
  enter_loops<lp::bfloat16, Eigen::bfloat16>("bfloat16");
});

}  // namespace
}  // namespace bench
