// Plain loops that a compiler should vectorise. vectorised_test.py looks for each marked line in
// its report. The program then compares them with the same arithmetic, one value at a time.
#include <cstdint>
#include <cstdio>
#include <cstring>
#include <vector>

#include "lowprec/numbers.hpp"

namespace lp = lowprec;

namespace {

constexpr std::size_t count = 65536;

template <class T>
[[gnu::noinline]] void blend(const T* __restrict x, const T* __restrict y, T* __restrict z) {
  for (std::size_t i = 0; i < count; ++i)  // vectorised
    z[i] = x[i] + T(0.25) * (y[i] - x[i] * y[i]) / x[i];
}

template <class T>
[[gnu::noinline]] T blend_one(T x, T y) {
  return x + T(0.25) * (y - x * y) / x;
}

// Every code meets 16 others.
template <class T>
int count_differences() {
  std::vector<std::uint16_t> codes(2 * count);
  std::vector<T> x(2 * count);
  std::vector<T> z(count);
  int differences = 0;
  for (std::size_t round = 0; round < 16; ++round) {
    for (std::size_t i = 0; i < count; ++i) {
      codes[i] = static_cast<std::uint16_t>(i);
      codes[count + i] = static_cast<std::uint16_t>(i * (2 * round * round + 1) + 257 * round);
    }
    std::memcpy(x.data(), codes.data(), x.size() * sizeof(T));
    lp::seed_rounding(round);
    blend(x.data(), x.data() + count, z.data());
    lp::seed_rounding(round);
    for (std::size_t i = 0; i < count; ++i) {
      const T alone = blend_one(x[i], x[count + i]);
      differences += lp::lane::to_bits(float{alone}) == lp::lane::to_bits(float{z[i]}) ? 0 : 1;
    }
  }
  return differences;
}

}  // namespace

int main() { return std::printf("%d differences\n", count_differences<NUMBER>()) < 0 ? 1 : 0; }
