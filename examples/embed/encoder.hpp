// BERT (Devlin et al., 2019) with mean pooling, written with lowprec's functions and none of its
// layers. A forward returns all that its backward needs, so several may be in flight.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "embed/batch.hpp"
#include "embed/tape.hpp"
#include "embed/weights.hpp"

namespace embed {

template <class P>
class encoder {
  using T = typename P::activation;
  using matrix = lp::array_view<T, 2>;

  // What `norm(skip + dropout(branch))` keeps.
  struct saved_norm {
    lp::stochastic mask;
    matrix sum;
    lp::array_view<lp::row_statistics, 1> statistics;
    matrix y;
  };

  struct saved_block {
    matrix x;
    matrix qkv;
    lp::attention_options options;
    lp::array_view<float, 4> statistics;
    matrix attended;
    saved_norm attention;
    matrix up;
    matrix activated;
    saved_norm mlp;
  };

 public:
  struct pass {
    const padded_batch& batch;
    tape& memory;
    lp::phase phase;
    saved_norm embedding{};
    std::vector<saved_block> blocks{};
    lp::array_view<float, 2> embeddings{};  // a row for each sentence
  };

  encoder(const bert_config& config, lp::counter seed, const lp::parallel& exec)
      : weights(config), c_(config), seed_(seed), exec_(exec) {}

  pass forward(const padded_batch& batch, tape& memory, lp::phase phase) {
    memory.rewind();
    pass p{batch, memory, phase};
    matrix x = embed_tokens(p);
    for (block_weights<P>& w : weights.blocks) x = p.blocks.emplace_back(block(p, w, x)).mlp.y;
    p.embeddings = memory.take<float>({batch.sentences, c_.width});
    lp::mean_pool(exec_, by_sentence(p, x), batch.mask(), p.embeddings);
    return p;
  }

  // The first backward of a step overwrites the weights' gradients, and the second adds to them.
  void backward(const pass& p, const lp::array_view<float, 2>& d_embeddings, bool is_second) {
    is_second_ = is_second;
    const matrix dy = rows(p, c_.width);
    lp::mean_pool_backward(exec_, d_embeddings, p.batch.mask(), by_sentence(p, dy));
    for (std::size_t i = p.blocks.size(); i-- > 0;)
      block_backward(p, weights.blocks[i], p.blocks[i], dy);
    embed_tokens_backward(p, dy);
  }

  bert_weights<P> weights;

 private:
  matrix embed_tokens(pass& p) {
    const matrix x = rows(p, c_.width);
    const matrix term = rows(p, c_.width);
    lp::embedding(exec_, weights.words.values, lp::view(p.batch.tokens), x);
    lp::embedding(exec_, weights.types.values, lp::view(p.batch.types), term);
    lp::transform(exec_, lp::add{}, x, term, x);
    lp::embedding(exec_, weights.positions.values, lp::view(p.batch.positions), term);
    p.embedding = norm(p, weights.norm, x, term);
    p.embedding.mask = lp::dropout(exec_, p.embedding.y, p.embedding.y, dropout(p), new_noise());
    return p.embedding.y;
  }

  void embed_tokens_backward(const pass& p, const matrix& dy) {
    const matrix dx = rows(p, c_.width);
    lp::dropout_backward(exec_, dy, dy, dropout(p), p.embedding.mask);
    norm_backward(weights.norm, p.embedding, dy, dx);
    const auto scatter = [&](const std::vector<std::int32_t>& indices, const tensor<P, 2>& table) {
      lp::embedding_backward(exec_, lp::view(indices), dx, table.gradient_for(is_second_),
                             workspace_);
    };
    scatter(p.batch.tokens, weights.words);
    scatter(p.batch.types, weights.types);
    scatter(p.batch.positions, weights.positions);
  }

  saved_block block(const pass& p, block_weights<P>& w, const matrix& x) {
    saved_block s{};
    s.x = x;
    s.qkv = linear(p, w.qkv, x);
    s.options.key_mask = p.batch.mask();
    s.options.dropout = p.phase == lp::phase::training ? c_.attention_dropout : 0;
    s.options.noise = new_noise();
    s.statistics = p.memory.template take<float>({p.batch.sentences, p.batch.length, c_.heads, 2});
    s.attended = rows(p, c_.width);
    lp::attention(exec_, split<const T>(p, s.qkv), heads(p, s.attended), s.statistics, workspace_,
                  s.options);
    s.attention = add_and_norm(p, w.attention_norm, x, linear(p, w.attention_out, s.attended));

    s.up = linear(p, w.up, s.attention.y);
    s.activated = rows(p, c_.mlp_width);
    lp::activate(exec_, lp::gelu{}, s.up, s.activated);
    s.mlp = add_and_norm(p, w.mlp_norm, s.attention.y, linear(p, w.down, s.activated));
    return s;
  }

  // Replaces `dy`, the gradient of the block's output, by that of its input.
  void block_backward(const pass& p, block_weights<P>& w, const saved_block& s, const matrix& dy) {
    scratch_.rewind();
    const matrix d_skip = scratch_.take<T>(dy.shape());
    const matrix d_branch = scratch_.take<T>(dy.shape());
    const matrix d_up = scratch_.take<T>(s.up.shape());
    const matrix d_attended = scratch_.take<T>(dy.shape());
    const matrix d_qkv = scratch_.take<T>(s.qkv.shape());

    norm_backward(w.mlp_norm, s.mlp, dy, d_skip);
    lp::dropout_backward(exec_, d_skip, d_branch, dropout(p), s.mlp.mask);
    linear_backward(w.down, s.activated, d_branch, d_up);
    lp::activate_backward(exec_, lp::gelu{}, s.up, d_up, d_up);
    linear_backward(w.up, s.attention.y, d_up, lp::accumulate_into(d_skip));

    norm_backward(w.attention_norm, s.attention, d_skip, dy);
    lp::dropout_backward(exec_, dy, d_branch, dropout(p), s.attention.mask);
    linear_backward(w.attention_out, s.attended, d_branch, d_attended);
    lp::attention_backward(exec_, split<const T>(p, s.qkv), heads(p, s.attended), s.statistics,
                           heads(p, d_attended), split<T>(p, d_qkv), workspace_, s.options);
    linear_backward(w.qkv, s.x, d_qkv, lp::accumulate_into(dy));
  }

  matrix linear(const pass& p, linear_weights<P>& w, const matrix& x) {
    const matrix y = rows(p, w.bias.values.size());
    lp::linear<typename P::matmul>(exec_, x, w.weight.values, w.bias.values, y, w.guard,
                                   {.is_evaluation = p.phase != lp::phase::training});
    return y;
  }

  void linear_backward(linear_weights<P>& w, const matrix& x, const matrix& dy,
                       const lp::gradient_view<T, 2>& dx) {
    lp::linear_backward<typename P::matmul>(
        exec_, x, w.weight.values, dy,
        {dx, w.weight.gradient_for(is_second_), w.bias.gradient_for(is_second_)}, workspace_,
        w.guard);
  }

  saved_norm add_and_norm(const pass& p, const norm_weights& w, const matrix& skip,
                          const matrix& branch) {
    const lp::stochastic mask = lp::dropout(exec_, branch, branch, dropout(p), new_noise());
    saved_norm s = norm(p, w, skip, branch);
    s.mask = mask;
    return s;
  }

  // The sum takes the place of `branch`.
  saved_norm norm(const pass& p, const norm_weights& w, const matrix& skip, const matrix& branch) {
    const saved_norm s{{},
                       branch,
                       p.memory.template take<lp::row_statistics>({skip.extent(0)}),
                       rows(p, c_.width)};
    lp::layer_norm(exec_, skip, w.weight.values, w.bias.values, c_.eps, s.y, s.statistics,
                   {.branch = branch, .sum = s.sum});
    return s;
  }

  void norm_backward(const norm_weights& w, const saved_norm& s, const matrix& dy,
                     const matrix& d_sum) {
    lp::layer_norm_backward(
        exec_, s.sum, w.weight.values, s.statistics, dy,
        {d_sum, w.weight.gradient_for(is_second_), w.bias.gradient_for(is_second_)}, workspace_);
  }

  float dropout(const pass& p) const { return p.phase == lp::phase::training ? c_.dropout : 0; }
  lp::stochastic new_noise() { return {.seed = seed_, .step = draws_++}; }

  // A row for each position.
  static matrix rows(const pass& p, lp::index_t width) {
    return p.memory.template take<T>({p.batch.sentences * p.batch.length, width});
  }
  static auto by_sentence(const pass& p, const matrix& x) {
    return lp::reshaped(x, p.batch.sentences, p.batch.length, x.extent(1));
  }

  // The heads of one of the projections that the rows of `x` join.
  lp::array_view<T, 4> heads(const pass& p, const matrix& x, lp::index_t projection = 0) const {
    const lp::index_t head_width = c_.width / c_.heads;
    return lp::strided(x.data() + projection * c_.width,
                       {p.batch.sentences, p.batch.length, c_.heads, head_width},
                       {p.batch.length * x.stride(0), x.stride(0), head_width, 1});
  }
  template <class Element>
  lp::qkv<Element> split(const pass& p, const matrix& x) const {
    return {heads(p, x, 0), heads(p, x, 1), heads(p, x, 2)};
  }

  bert_config c_;
  lp::counter seed_;
  lp::parallel exec_;
  std::uint64_t draws_ = 0;
  bool is_second_ = false;
  tape scratch_;
  lp::buffer<std::byte> workspace_;
};

}  // namespace embed
