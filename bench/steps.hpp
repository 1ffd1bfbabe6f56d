// Whole training steps under any policy, for steps.cpp and for your own files in local/.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "charlm/learner.hpp"
#include "lowprec/lowprec.hpp"
#include "mnist/net.hpp"
#include "suite.hpp"

namespace bench {

namespace lp = lowprec;

// Too low a rate to learn the one batch by heart, after which its gradients would vanish.
inline examples::settings idle_settings() { return {.lr = 1e-6F}; }

template <class P>
void enter_mnist_step(const std::string& policy) {
  enter("mnist step", "lowprec " + policy, 0, [] {
    constexpr int64_t batch = 64;
    std::vector<std::uint8_t> labels(batch);
    for (std::size_t i = 0; i < labels.size(); ++i) labels[i] = static_cast<std::uint8_t>(i % 10);
    auto learner =
        std::make_shared<examples::digit_learner<P, lp::parallel>>(idle_settings(), lp::parallel{});
    const auto images = gaussian<typename P::activation>(batch * 28 * 28);
    return trial{[learner, images, labels] {
      learner->find_gradients(lp::view(images, batch, 28, 28, 1), lp::view(labels));
      learner->optimizer.step();
    }};
  });
}

template <class P>
void enter_transformer_step(const std::string& policy) {
  enter("transformer step", "lowprec " + policy, 0, [] {
    constexpr std::size_t batch = 12;
    constexpr std::size_t length = examples::transformer_shape::context + 1;
    constexpr int alphabet = 65;
    const auto letters = std::make_shared<std::vector<std::int32_t>>(batch * length);
    for (std::size_t i = 0; i < letters->size(); ++i)
      (*letters)[i] = static_cast<int>(i * i / 7 % alphabet);
    examples::passages passages;
    for (std::size_t i = 0; i < batch; ++i) passages.emplace_back(&(*letters)[i * length], length);
    const auto learner = std::make_shared<examples::language_learner<P, lp::adamw, lp::parallel>>(
        alphabet, idle_settings(), lp::parallel{});
    return trial{[letters, passages, learner] {
      learner->predict(passages, lp::phase::training);
      learner->find_gradients(1);
      learner->update(0);
    }};
  });
}

// One clipped step over some matrices.
template <class P, class Rule = lp::adamw>
void enter_optimizer_step(const std::string& work, const std::string& policy, int64_t tensors = 1,
                          int64_t rows = 1 << 13, int64_t columns = 1 << 12) {
  struct state {
    array<typename P::weight> w;
    array<typename P::gradient> g;
    lp::optimizer<P, Rule> optimizer{};
  };
  enter(work, "lowprec " + policy, 0, [=] {
    const int64_t size = rows * columns;
    const auto run = std::make_shared<state>(
        state{gaussian<typename P::weight>(tensors * size),
              gaussian<typename P::gradient>(tensors * size, operand::second)});
    for (int64_t i = 0; i < tensors; ++i) {
      run->optimizer.add(std::to_string(i), lp::view(run->w.data() + i * size, rows, columns),
                         lp::view(run->g.data() + i * size, rows, columns));
    }
    return trial{[run] { run->optimizer.step({.clip_norm = 1}); }};
  });
}

}  // namespace bench
