// Training steps under any policy, for steps.cpp and for your own files in local/.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "charlm/learner.hpp"
#include "lowprec/lowprec.hpp"
#include "mnist/net.hpp"
#include "optimizers.hpp"

namespace bench {

// Too low a rate to learn the one batch by heart, after which its gradients would vanish.
inline examples::settings idle_settings() { return {.lr = 1e-6F}; }

template <class P>
void enter_mnist_step(const std::string& policy) {
  enter({"step", "mnist", policy}, {"mnist step", policy}, [] {
    constexpr int64_t batch = 64;
    std::vector<std::uint8_t> labels(batch);
    for (std::size_t i = 0; i < labels.size(); ++i) labels[i] = static_cast<std::uint8_t>(i % 10);
    auto learner =
        std::make_shared<examples::digit_learner<P, lp::parallel>>(idle_settings(), lp::parallel{});
    const auto images = gaussian<typename P::activation>(batch * 28 * 28);
    return trial{[learner, images, labels] {
                   learner->find_gradients(lp::view(images, batch, 28, 28, 1), lp::view(labels));
                   learner->optimizer.step();
                 },
                 {.elements = batch}};
  });
}

template <class P>
void enter_transformer_step(const std::string& policy) {
  enter({"step", "transformer", policy}, {"transformer step", policy}, [] {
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
                 },
                 {.elements = batch * (length - 1)}};
  });
}

// Both networks' steps, and AdamW's step alone.
template <class P>
void enter_policy(const std::string& policy) {
  enter_mnist_step<P>(policy);
  enter_transformer_step<P>(policy);
  enter_rule<P, lp::adamw>("adamw", policy);
}

}  // namespace bench
