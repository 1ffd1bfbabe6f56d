// Plain loops over single values, with our types and with Eigen's.
#include <Eigen/Core>

#include "suite.hpp"

namespace bench {
namespace {

constexpr int64_t length = 4096;

// So that the compiler takes a result for used.
template <class T>
void keep(T result) {
  asm volatile("" : : "g"(result) : "memory");
}

template <class T>
void enter_loops(const std::string& type, const std::string& contender) {
  enter("scalar a * x + y, " + type, contender, 0, [] {
    return trial{[x = gaussian<T>(length), y = gaussian<T>(length, operand::second),
                  z = gaussian<T>(length)]() mutable {
      const T a = y.back();
      for (std::size_t i = 0; i < x.size(); ++i) z[i] = a * x[i] + y[i];
      keep(z.data());
    }};
  });
  enter("scalar dot product, " + type, contender, 0, [] {
    return trial{[x = gaussian<T>(length), y = gaussian<T>(length, operand::second)] {
      T sum(0);
      for (std::size_t i = 0; i < x.size(); ++i) sum += x[i] * y[i];
      keep(static_cast<float>(sum));
    }};
  });
}

const entries scalar_entries([] {
  enter_loops<lowprec::half>("half", "lowprec type");
  enter_loops<Eigen::half>("half", "Eigen");
  enter_loops<lowprec::bfloat16>("bfloat16", "lowprec type");
  enter_loops<Eigen::bfloat16>("bfloat16", "Eigen");
});

}  // namespace
}  // namespace bench
