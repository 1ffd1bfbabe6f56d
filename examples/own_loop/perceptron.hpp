// A perceptron with one hidden layer, written by hand in Eigen. The lines that differ from an fp32
// program are marked with an arrow.
#pragma once

#include <Eigen/Core>
#include <algorithm>
#include <cmath>
#include <cstdint>

#include "common/classifier.hpp"
#include "lowprec/eigen.hpp"

namespace examples {

template <class T>
using matrix = Eigen::Matrix<T, Eigen::Dynamic, Eigen::Dynamic, Eigen::RowMajor>;

template <class P>  // <- lp::fp32, lp::mixed_fp16, lp::mixed_bf16, ...
struct perceptron {
  using activation = typename P::activation;
  using images = lp::array_view<const activation, 4>;
  using labels = lp::array_view<const std::uint8_t, 1>;

  matrix<typename P::weight> w1{256, 784}, w2{10, 256};      // <- were float
  matrix<typename P::gradient> dw1{256, 784}, dw2{10, 256};  // <-
  matrix<activation> hidden, d_hidden, d_logits;             // <-
  Eigen::RowVectorXf b1 = Eigen::RowVectorXf::Zero(256), db1 = b1;
  Eigen::RowVectorXf b2 = Eigen::RowVectorXf::Zero(10), db2 = b2;
  matrix<float> logits;
  float loss = 0;

  lp::parallel cpu;
  lp::optimizer<P, lp::adamw> optimizer;

  perceptron(const settings& chosen, const lp::parallel& threads)
      : cpu(threads), optimizer({.lr = chosen.lr}, scaling(chosen), cpu) {
    lp::fill_uniform(cpu, lp::view(w1), 1.0F / 28, {.seed = chosen.seed, .stream = 1, .step = 0});
    lp::fill_uniform(cpu, lp::view(w2), 1.0F / 16, {.seed = chosen.seed, .stream = 2, .step = 0});
    optimizer.seed() = chosen.seed;
    optimizer.add("w1", lp::view(w1), lp::view(dw1));
    optimizer.add("b1", lp::view(b1), lp::view(db1));
    optimizer.add("w2", lp::view(w2), lp::view(dw2));
    optimizer.add("b2", lp::view(b2), lp::view(db2));
  }

  // Eigen would sum a product of halves in half. lp::gemm sums in float.
  void forward(const lp::array_view<const activation, 2>& x) {
    hidden.resize(x.extent(0), w1.rows());
    logits.resize(x.extent(0), w2.rows());
    lp::gemm(cpu, x, lp::transposed(lp::view(w1)), lp::view(hidden),
             lp::chain{lp::bias{lp::view(b1)}, lp::relu{}});
    lp::gemm(cpu, lp::view(hidden), lp::transposed(lp::view(w2)), lp::view(logits),
             lp::bias{lp::view(b2)});
  }

  void find_gradients(const images& batch, const labels& y, float loss_weight) {
    const auto x = lp::reshaped(batch, y.size(), 784);
    forward(x);
    const float share = 1 / static_cast<float>(std::max<lp::index_t>(y.size(), 1));
    matrix<float> errors = (logits.colwise() - logits.rowwise().maxCoeff()).array().exp();
    errors.array().colwise() /= errors.rowwise().sum().array().eval();
    loss = 0;
    for (lp::index_t row = 0; row < y.size(); ++row) {
      loss -= share * std::log(errors(row, y(row)));
      errors(row, y(row)) -= 1;
    }

    errors *= share * loss_weight * optimizer.loss_scale();  // <- scale the loss
    d_logits = errors.cast<activation>();
    d_hidden.resizeLike(hidden);
    lp::gemm(cpu, lp::view(d_logits), lp::view(w2), lp::view(d_hidden));
    d_hidden = (hidden.array() > activation(0)).select(d_hidden, activation(0));
    lp::gemm(cpu, lp::transposed(lp::view(d_logits)), lp::view(hidden), lp::view(dw2));
    lp::gemm(cpu, lp::transposed(lp::view(d_hidden)), x, lp::view(dw1));
    db2 = errors.colwise().sum();
    db1 = d_hidden.template cast<float>().colwise().sum();
  }

  void update(double /*progress*/) {
    optimizer.step({.clip_norm = 1});  // <- unscales and clips, or skips an overflow
  }

  lp::index_t count_correct(const images& batch, const labels& y) {
    forward(lp::reshaped(batch, y.size(), 784));
    lp::index_t correct = 0;
    for (lp::index_t row = 0; row < y.size(); ++row) {
      Eigen::Index best = 0;
      logits.row(row).maxCoeff(&best);
      correct += best == y(row) ? 1 : 0;
    }
    return correct;
  }

  float latest_loss() const { return loss; }
  void for_each_optimizer(const auto& f) { f(optimizer, ""); }
  void show_to(lp::diagnostics& watcher) const {
    watcher.observe(cpu, "hidden", lp::view(hidden));
    watcher.observe(cpu, "d_hidden", lp::view(d_hidden));
  }
  void list_state(lp::state_list& state) { state.add(optimizer); }
};

}  // namespace examples
