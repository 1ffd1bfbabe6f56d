#include "registry.hpp"

#include <algorithm>
#include <random>
#include <stdexcept>

#include "shapes.hpp"

namespace bench {
namespace {

registry entered;

template <class... Shape>
auto& waiting() {
  static std::vector<void (*)(const Shape&...)> functions;
  return functions;
}

template <class Shape>
bool enter_product(const std::string& name) {
  const auto shape = Shape::named(name);
  if (!shape) return false;
  for (const auto enter_some : waiting<Shape>()) enter_some(*shape);
  return true;
}

std::vector<std::string> usual_products() {
  std::vector<std::string> names = {"gemm 1024x1024x1024 nn", "gemm 1024x1536x576 nt",
                                    "gemm 64x128x9216 nt",    "gemm 16x4096x4096 nt",
                                    "gemm 1x8192x8192 nt",    "gemm 16x16x16 nn",
                                    "gemm 256x64x64 nt"};
  for (const std::string conv :
       {"conv 64x26x26x32 k64 r3 s1 p0 g1 ", "conv 1x8x8x16 k16 r3 s1 p1 g1 "}) {
    for (const char* const pass : {"forward", "data", "weights"}) names.push_back(conv + pass);
  }
  return names;
}

// The table tells our contenders from the peers by this word.
table_row as_ours(const table_row& row) { return {row.work, "lowprec " + row.contender}; }

}  // namespace

entries::entries(void (*enter_some)()) noexcept { waiting<>().push_back(enter_some); }
entries::entries(void (*enter_some)(const gemm_shape&)) noexcept {
  waiting<gemm_shape>().push_back(enter_some);
}
entries::entries(void (*enter_some)(const conv_shape&)) noexcept {
  waiting<conv_shape>().push_back(enter_some);
}

void enter(const case_name& name, const table_row& row, const std::function<trial()>& prepare) {
  std::string path = name.function + '/' + name.input + '/' + name.type;
  std::ranges::replace(path, ' ', '/');
  entered.contenders.push_back({path, as_ours(row), prepare});
}

void enter_peer(const table_row& row, const std::function<trial()>& prepare) {
  entered.contenders.push_back({"", row, prepare});
}

void enter_plan(const table_row& row, const std::function<std::string()>& plan) {
  entered.plans.push_back({as_ours(row), plan});
}

const registry& enter_all(const std::vector<std::string>& products) {
  for (const auto enter_some : waiting<>()) enter_some();
  for (const std::string& name : products.empty() ? usual_products() : products) {
    if (!enter_product<gemm_shape>(name) && !enter_product<conv_shape>(name))
      throw std::invalid_argument("'" + name + "' names no product");
  }
  return entered;
}

std::string shape_text(const std::vector<int64_t>& extents) {
  std::string text;
  for (const int64_t size : extents) text += (text.empty() ? "" : "x") + std::to_string(size);
  return text;
}

const std::vector<float>& deviates(operand which) {
  static const auto first = [] {
    std::mt19937 random(1);  // NOLINT(cert-msc32-c,cert-msc51-cpp): the same in every run
    std::normal_distribution<float> normal;
    std::vector<float> values(100'003);  // a prime, so that no two rows are alike
    for (float& each : values) each = normal(random);
    return values;
  }();
  static const std::vector<float> second(first.rbegin(), first.rend());
  return which == operand::first ? first : second;
}

}  // namespace bench
