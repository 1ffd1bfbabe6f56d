// Fits a weight in half, on two threads.
#include <lowprec/lowprec.hpp>

static_assert(LOWPREC_VERSION >= 100);

int main() {
  namespace lp = lowprec;
  const lp::parallel two{.threads = 2};
  lp::half w[1]{};
  lp::half g[1]{};
  lp::optimizer<lp::mixed_fp16, lp::sgd> opt({.lr = 0.5F}, {}, two);
  opt.add("w", lp::view(w), lp::view(g));
  while (opt.steps() < 20) {
    g[0] = lp::half(opt.loss_scale() * (w[0] - 3));
    opt.step();
  }
  return w[0] == 3.0F && opt.skipped_steps() > 0 && two.concurrency() == 2 ? 0 : 1;
}
