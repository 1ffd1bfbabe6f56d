// One clipped step over 2^25 weights, under each update and state policy.
#include <memory>
#include <string>
#include <vector>

#include "lowprec/lowprec.hpp"
#include "suite.hpp"

namespace bench {
namespace {

namespace lp = lowprec;

template <class Update, class State>
struct bf16_with : lp::mixed_bf16 {
  using update = Update;
  using state = State;
};

template <class P, class Rule>
struct one_matrix {
  static constexpr int64_t rows = 1 << 13;
  static constexpr int64_t columns = 1 << 12;

  std::vector<typename P::weight> w = gaussian<typename P::weight>(rows * columns);
  std::vector<typename P::gradient> g{w.rbegin(), w.rend()};
  lp::optimizer<P, Rule> optimizer;

  one_matrix() { optimizer.add("w", lp::view(w, rows, columns), lp::view(g, rows, columns)); }
};

template <class Update, class State, class Rule = lp::adamw>
void enter_step(const std::string& work, const std::string& policy) {
  enter(work, "lowprec " + policy, 0, [] {
    return [run = std::make_shared<one_matrix<bf16_with<Update, State>, Rule>>()] {
      run->optimizer.step({.clip_norm = 1});
    };
  });
}

const entries optimizer_entries([] {
  enter_step<lp::master_copy, float>("adamw with masters", "master_copy");
  enter_step<lp::split_master, float>("adamw with masters", "split_master");
  enter_step<lp::kahan, lp::bfloat16>("adamw without masters", "kahan");
  enter_step<lp::stochastic_update, lp::bfloat16>("adamw without masters", "pure_bf16");
  enter_step<lp::stochastic_update, lp::block8>("adamw without masters", "block8");
  enter_step<lp::direct_update, float>("adamw without masters", "direct_update");
  enter_step<lp::master_copy, float, lp::adafactor>("adafactor with masters", "master_copy");
});

}  // namespace
}  // namespace bench
