// Functions that gather from several places of their input: embedding, pooling and attention.
#include <algorithm>

#include "ops/functions.hpp"

namespace bench {
namespace {

// Tokens, the table's entries and their width.
constexpr auto embedding_passes = []<class T>(arrays& make, const sizes& s) {
  const auto tokens = make.indices(s[0], s[1]);
  const auto table = make.first<T>(s[1], s[2]);
  const auto y = make.zeros<T>(s[0], s[2]);
  const auto dy = make.second<T>(s[0], s[2]);
  const auto d_table = make.zeros<T>(s[1], s[2]);
  // The forward reads as much of the table as it writes.
  return passes{{[=] { lp::embedding(cpu, table, tokens, y); }, touching(y, y, tokens)},
                {[=, &make] { lp::embedding_backward(cpu, tokens, dy, d_table, make.workspace); },
                 touching(dy, d_table, tokens)}};
};

// Images, their height, width and channels. The window is that of ResNet's stem.
constexpr auto pool2d_passes = []<class T>(arrays& make, const sizes& s) {
  const lp::pool2d_options window{{3, 3}, {2, 2}, {1, 1}};
  const auto x = make.first<T>(s[0], s[1], s[2], s[3]);
  const auto dx = make.zeros<T>(s[0], s[1], s[2], s[3]);
  const auto p = lp::pool2d_output_shape(x, window);
  const auto y = make.zeros<T>(p[0], p[1], p[2], p[3]);
  const auto dy = make.second<T>(p[0], p[1], p[2], p[3]);
  const auto winners = make.zeros<std::uint16_t>(p[0], p[1], p[2], p[3]);
  return passes{
      {[=] { lp::max_pool2d(cpu, x, y, winners, window); }, touching(x, y, winners)},
      {[=] { lp::max_pool2d_backward(cpu, winners, dy, dx, window); }, touching(dx, dy, winners)},
      {[=] { lp::avg_pool2d(cpu, x, y, window); }, touching(x, y)},
      {[=] { lp::avg_pool2d_backward(cpu, dy, dx, window); }, touching(dx, dy)}};
};

// Sequences, their length and their width. None has padding, but the mask is read.
constexpr auto mean_pool_passes = []<class T>(arrays& make, const sizes& s) {
  const auto x = make.first<T>(s[0], s[1], s[2]);
  const auto dx = make.zeros<T>(s[0], s[1], s[2]);
  const auto y = make.zeros<T>(s[0], s[2]);
  const auto dy = make.second<T>(s[0], s[2]);
  const auto mask = make.zeros<std::uint8_t>(s[0], s[1]);
  std::fill_n(mask.data(), mask.size(), 1);
  return passes{{[=] { lp::mean_pool(cpu, x, mask, y); }, touching(x, mask, y)},
                {[=] { lp::mean_pool_backward(cpu, dy, mask, dx); }, touching(dx, mask, dy)}};
};

// Sequences, positions, heads and their width.
constexpr auto attention_passes = []<class T>(arrays& make, const sizes& s) {
  const auto first = [&] { return make.first<T>(s[0], s[1], s[2], s[3]); };
  const auto second = [&] { return make.second<T>(s[0], s[1], s[2], s[3]); };
  const lp::qkv<const T> x{first(), second(), first()};
  const lp::qkv<T> dx{first(), first(), first()};
  const auto y = first();
  const auto dy = second();
  const auto statistics = make.zeros<float>(s[0], s[1], s[2], 2);
  const lp::attention_options options{.causal = true};
  // The causal mask spares half of each product. The forward has two products, the backward five.
  const auto product = static_cast<double>(y.size() * s[1]);
  return passes{{[=, &make] { lp::attention(cpu, x, y, statistics, make.workspace, options); },
                 with_flops(2 * product, touching(x.q, x.k, x.v, y))},
                {[=, &make] {
                   lp::attention_backward(cpu, x, y, statistics, dy, dx, make.workspace, options);
                 },
                 with_flops(5 * product, touching(x.q, x.k, x.v, y, dy, dx.q, dx.k, dx.v))}};
};

const entries gathering_entries([] {
  enter_functions({"embedding", "embedding_backward"}, {{32, 128, 256}, {8192, 16384, 768}},
                  embedding_passes);
  enter_functions({"max_pool2d", "max_pool2d_backward", "avg_pool2d", "avg_pool2d_backward"},
                  {{1, 16, 16, 32}, {8, 112, 112, 64}}, pool2d_passes);
  enter_functions({"mean_pool", "mean_pool_backward"}, {{2, 16, 256}, {64, 256, 384}},
                  mean_pool_passes);
  enter_functions({"attention", "attention_backward"}, {{1, 32, 4, 64}, {2, 1024, 9, 64}},
                  attention_passes);
});

}  // namespace
}  // namespace bench
