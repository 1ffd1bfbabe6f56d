// Trains one encoder on both sentences of each pair. Within a batch, each anchor must be more
// similar to its own positive than to the others, which is sentence-transformers'
// MultipleNegativesRankingLoss (Henderson et al., 2017).
#pragma once

#include <cmath>
#include <cstddef>
#include <numeric>
#include <vector>

#include "embed/encoder.hpp"

namespace embed {

// The cross-entropy of 20 times the cosines, in floats under every policy.
class ranking_loss {
  using matrix = lp::array_view<float, 2>;

 public:
  explicit ranking_loss(lp::index_t width)
      : gain_(static_cast<std::size_t>(width), std::sqrt(20 / static_cast<float>(width))) {}

  const lp::saved_cross_entropy<lp::serial>& forward(const matrix& anchors,
                                                     const matrix& positives) {
    const lp::index_t pairs = anchors.extent(0);
    memory_.rewind();
    anchors_ = scale_rows(anchors), positives_ = scale_rows(positives);
    scores_ = memory_.take<float>({pairs, pairs});
    lp::gemm(exec_, anchors_.y, lp::transposed(positives_.y), scores_);

    const auto labels = memory_.take<int>({pairs});
    std::iota(labels.data(), labels.data() + pairs, 0);
    lp::cross_entropy(exec_, scores_, labels, result_);
    return result_;
  }

  struct gradients {
    matrix anchors;
    matrix positives;
  };

  gradients backward(float loss_scale) {
    const matrix d_scores = memory_.take<float>(scores_.shape());
    lp::cross_entropy_backward(exec_, scores_, result_, loss_scale, d_scores);
    return {side_backward(anchors_, d_scores, positives_),
            side_backward(positives_, lp::transposed(d_scores), anchors_)};
  }

 private:
  struct side {
    matrix x;
    lp::array_view<lp::row_statistics, 1> statistics;
    matrix y;
  };

  // With our gain, an RMS norm gives each row the length sqrt(20).
  side scale_rows(const matrix& x) {
    const side s{x, memory_.take<lp::row_statistics>({x.extent(0)}),
                 memory_.take<float>(x.shape())};
    lp::rms_norm(exec_, x, lp::view(gain_), 1e-24F, s.y, s.statistics);
    return s;
  }

  matrix side_backward(const side& own, const matrix& d_scores, const side& other) {
    const matrix dy = memory_.take<float>(own.x.shape());
    const matrix dx = memory_.take<float>(own.x.shape());
    lp::gemm(exec_, d_scores, other.y, dy);
    lp::rms_norm_backward(exec_, own.x, lp::view(gain_), own.statistics, dy, {.dx = dx},
                          workspace_);
    return dx;
  }

  lp::serial exec_;
  std::vector<float> gain_;
  tape memory_;
  lp::buffer<std::byte, lp::serial> workspace_;
  side anchors_;
  side positives_;
  matrix scores_;
  lp::saved_cross_entropy<lp::serial> result_;
};

template <class P>
class siamese {
 public:
  struct outcome {
    float loss;
    lp::index_t correct;
    lp::array_view<const float, 2> anchors;  // their embeddings, until the next pass
  };

  siamese(const bert_config& config, float lr, lp::counter seed, const lp::parallel& exec)
      : model(config, seed, exec), optimizer({.lr = lr}, {}, exec), loss_(config.width) {
    model.weights.for_each_tensor(
        [&](const auto& each) { optimizer.add(each.name, each.values, each.gradient); });
  }

  // In training, it also finds the gradients.
  outcome run(const padded_batch& anchors, const padded_batch& positives, lp::phase phase) {
    const auto first = model.forward(anchors, first_tape_, phase);
    const auto second = model.forward(positives, second_tape_, phase);
    const auto& result = loss_.forward(first.embeddings, second.embeddings);
    if (phase == lp::phase::training) {
      const auto d_embeddings = loss_.backward(optimizer.loss_scale());
      model.backward(first, d_embeddings.anchors, /*is_second=*/false);
      model.backward(second, d_embeddings.positives, /*is_second=*/true);
    }
    return {result.value(), result.correct(), first.embeddings};
  }

  encoder<P> model;
  lp::optimizer<P, lp::adamw> optimizer;

 private:
  ranking_loss loss_;
  tape first_tape_;
  tape second_tape_;
};

}  // namespace embed
