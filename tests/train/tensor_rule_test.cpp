// A user's rule over whole tensors.
#include <cmath>
#include <vector>

#include "lowprec/checkpoint.hpp"
#include "support/files.hpp"
#include "support/training.hpp"

namespace {

// A step along m * transposed(m) * m over the norm of m, where m sums the gradients. As in Muon,
// the products are the host's to launch.
struct cubed_momentum {
  float lr = 0.5F;

  static constexpr int stages = 1;
  struct state {
    lp::index_t rows;
    lp::index_t columns;
    float* momentum;
    float* norm;
    float* gram;
    float* direction;
  };

  static state lay_out(lp::tensor_memory& memory) {
    if (memory.shape().size() != 2) throw lp::error("cubed_momentum: a tensor must be a matrix");
    const lp::index_t rows = memory.shape()[0];
    return {rows,
            memory.shape()[1],
            memory.saved("momentum", memory.shape()),
            memory.scratch(1),
            memory.scratch(rows * rows),
            memory.scratch(memory.size())};
  }

  template <class Team, class Tensor>
  LOWPREC_LANEWISE void reduce(int /*stage*/, const Team& team, const Tensor& tensor,
                               lp::index_t /*item*/) const {
    typename Team::lanes squares = 0.0F;
    team.each(0, tensor.size, [&](const auto& at) LOWPREC_INLINE {
      const auto sum = at.load(tensor.state.momentum) + tensor.gradient(at);
      at.store(tensor.state.momentum, sum);
      squares = squares + sum * sum;
    });
    const float total = lp::team_sum(team, squares);
    if (team.leads()) *tensor.state.norm = lp::lane::sqrt(total);
  }

  template <class Exec>
  void after(int /*stage*/, const Exec& exec, const state& own) const {
    const auto m = lp::view(own.momentum, own.rows, own.columns);
    const auto gram = lp::view(own.gram, own.rows, own.rows);
    lp::gemm(exec, m, lp::transposed(m), gram);
    lp::gemm(exec, gram, m, lp::view(own.direction, own.rows, own.columns));
  }

  template <class Team, class Tensor>
  LOWPREC_LANEWISE void update(const Team& team, const Tensor& tensor, lp::index_t /*item*/) const {
    team.each(0, tensor.size, [&](const auto& at) LOWPREC_INLINE {
      tensor.step(at, at.load(tensor.state.direction) * (-lr / *tensor.state.norm));
    });
  }
};

static_assert(lp::tensor_rule<cubed_momentum> && lp::tensor_rule<lp::adafactor> &&
              !lp::tensor_rule<lp::adam>);
static_assert(lp::update_rule<cubed_momentum>);

}  // namespace

TEST_CASE("a user's rule over whole tensors gets groups, skips, written weights and checkpoints") {
  // For m = c everywhere in 2 x 18, the direction is 36 c^3 and the norm is 6 c.
  auto w = test::filled<lp::bfloat16>(36, 64);
  auto g = test::filled<lp::bfloat16>(36, 1);
  const auto optimizer = [&] {
    test::optimizer<lp::mixed_bf16, cubed_momentum> opt({}, {}, test::exec());
    opt.add("w", lp::view(w, 2, 18), lp::view(g, 2, 18), opt.add_group({.lr_factor = 2}));
    return opt;
  };
  auto opt = optimizer();
  opt.step();
  CHECK(w[35] == 64 - 6);

  g[7] = lp::bfloat16(test::nan);
  CHECK(!opt.step().applied());
  g[7] = lp::bfloat16(1);
  const test::temporary_file file;
  lp::save(file.path(), opt);
  CHECK(lp::list_tensors(file.path()).at("w@momentum").shape == std::vector<lp::index_t>{2, 18});

  auto resumed = optimizer();
  CHECK(lp::load(file.path(), resumed).is_exact());
  w[0] = lp::bfloat16(100);
  resumed.step();
  CHECK((w[0] == 100 - 24 && w[35] == 58 - 24));

  auto vector = test::filled<lp::bfloat16>(4, 0);
  CHECK_REFUSED("must be a matrix", resumed.add("v", lp::view(vector), lp::view(g.data(), 4)));
  CHECK(resumed.parameters() == 36);
}
