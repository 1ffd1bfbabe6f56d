// Activations, SwiGLU, softmax, dropout and rotary embeddings.
#include "ops/functions.hpp"

namespace bench {
namespace {

template <class F>
void enter_activation() {
  const std::string variant = std::string(" ") + F::name;
  enter_functions(
      {"activate" + variant, "activate_backward" + variant}, matrices(),
      []<class T>(arrays& make, const sizes& s) {
        const auto x = make.first<T>(s[0], s[1]);
        const auto dy = make.second<T>(s[0], s[1]);
        const auto out = make.zeros<T>(s[0], s[1]);
        return passes{{[=] { lp::activate(cpu, F{}, x, out); }, touching(x, out)},
                      {[=] { lp::activate_backward(cpu, F{}, x, dy, out); }, touching(x, dy, out)}};
      });
}

constexpr auto swiglu_passes = []<class T>(arrays& make, const sizes& s) {
  const auto gate = make.first<T>(s[0], s[1]);
  const auto up = make.second<T>(s[0], s[1]);
  const auto y = make.zeros<T>(s[0], s[1]);
  const auto dy = make.second<T>(s[0], s[1]);
  const auto d_gate = make.zeros<T>(s[0], s[1]);
  const auto d_up = make.zeros<T>(s[0], s[1]);
  return passes{{[=] { lp::swiglu(cpu, gate, up, y); }, touching(gate, up, y)},
                {[=] {
                   lp::swiglu_backward(cpu, gate, up, dy, {d_gate, d_up});
                 },
                 touching(gate, up, dy, d_gate, d_up)}};
};

constexpr auto softmax_passes = []<class T>(arrays& make, const sizes& s) {
  const auto x = make.first<T>(s[0], s[1]);
  const auto y = make.zeros<T>(s[0], s[1]);
  const auto dy = make.second<T>(s[0], s[1]);
  const auto dx = make.zeros<T>(s[0], s[1]);
  return passes{{[=] { lp::softmax(cpu, x, y); }, touching(x, y)},
                {[=] { lp::softmax_backward(cpu, y, dy, dx); }, touching(y, dy, dx)}};
};

constexpr auto dropout_passes = []<class T>(arrays& make, const sizes& s) {
  const auto in = make.first<T>(s[0], s[1]);
  const auto out = make.zeros<T>(s[0], s[1]);
  const lp::stochastic mask{.step = 1};
  return passes{{[=] { lp::dropout(cpu, in, out, 0.1F, mask); }, touching(in, out)},
                {[=] { lp::dropout_backward(cpu, in, out, 0.1F, mask); }, touching(in, out)}};
};

// Sequences, positions, heads and their width.
constexpr auto rotary_passes = []<class T>(arrays& make, const sizes& s) {
  const auto in = make.first<T>(s[0], s[1], s[2], s[3]);
  const auto out = make.zeros<T>(s[0], s[1], s[2], s[3]);
  const auto angles = make.own<lp::rotary_table<>>(lp::rotary_frequencies(s[3]))->angles(s[1]);
  return passes{{[=] { lp::rotary(cpu, in, out, angles); }, touching(in, out, angles)},
                {[=] { lp::rotary_backward(cpu, in, out, angles); }, touching(in, out, angles)}};
};

const entries pointwise_entries([] {
  enter_activation<lp::relu>();
  enter_activation<lp::gelu>();
  enter_activation<lp::gelu_tanh>();
  enter_activation<lp::silu>();
  enter_functions({"swiglu", "swiglu_backward"}, matrices(), swiglu_passes);
  enter_functions({"softmax", "softmax_backward"}, matrices(), softmax_passes);
  enter_functions({"dropout", "dropout_backward"}, matrices(), dropout_passes);
  enter_functions({"rotary", "rotary_backward"}, {{1, 32, 4, 64}, {4, 1024, 32, 64}},
                  rotary_passes);
});

}  // namespace
}  // namespace bench
