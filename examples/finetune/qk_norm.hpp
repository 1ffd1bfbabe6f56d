// RMS normalisation of each head of the queries and the keys, which Qwen3 and Gemma 3 apply before
// attention. It works on the joined projection, and passes the values on.
#pragma once

#include <string>
#include <tuple>

#include "finetune/model.hpp"

namespace finetune {

// An item of these kernels is one head of one row.
template <class T>
struct qk_norm_forward {
  const T* x;
  lp::index_t query_heads;
  lp::index_t key_heads;
  lp::index_t width;
  const float* query_weight;
  const float* key_weight;
  float gain_at_zero;  // which is 1 if the weights are zero-centred
  float eps;
  float* rstd;  // of each item, for the backward pass
  T* y;

  LOWPREC_HOST_DEVICE lp::index_t all_heads() const { return query_heads + 2 * key_heads; }

  // Null for a head of values.
  LOWPREC_HOST_DEVICE const float* weight_of(lp::index_t item) const {
    const lp::index_t head = item % all_heads();
    return head < query_heads ? query_weight
                              : (head < query_heads + key_heads ? key_weight : nullptr);
  }

  template <class Team>
  LOWPREC_LANEWISE void operator()(const Team& team, lp::index_t item) const {
    const T* const in = x + item * width;
    T* const out = y + item * width;
    const float* const weight = weight_of(item);
    if (weight == nullptr)
      return team.each(0, width,
                       [&](const auto& at) LOWPREC_INLINE { at.store(out, at.load(in)); });

    typename Team::lanes squares = 0.0F;
    team.each(0, width, [&](const auto& at) LOWPREC_INLINE {
      squares = squares + at.load(in) * at.load(in);
    });
    const float r =
        1 / lp::lane::sqrt(lp::team_sum(team, squares) / static_cast<float>(width) + eps);
    if (team.leads()) rstd[item] = r;
    team.each(0, width, [&](const auto& at) LOWPREC_INLINE {
      at.store(out, at.load(in) * r * (at.load(weight) + gain_at_zero));
    });
  }

  template <class Cursor>
  LOWPREC_LANEWISE auto normed(const Cursor& at, lp::index_t item) const {
    return at.load(x + item * width) * rstd[item];
  }
};

template <class T>
struct qk_norm_backward {
  qk_norm_forward<T> saved;
  const T* dy;
  nn::gradient_target<T> dx;

  template <class Team>
  LOWPREC_LANEWISE void operator()(const Team& team, lp::index_t item) const {
    const lp::index_t first = item * saved.width;
    const float* const weight = saved.weight_of(item);
    if (weight == nullptr) {
      return team.each(0, saved.width, [&](const auto& at) LOWPREC_INLINE {
        dx.from(first).put(at, at.load(dy + first));
      });
    }
    const auto d_normed = [&](const auto& at) LOWPREC_INLINE {
      return at.load(dy + first) * (at.load(weight) + saved.gain_at_zero);
    };
    typename Team::lanes products = 0.0F;
    team.each(0, saved.width, [&](const auto& at) LOWPREC_INLINE {
      products = products + d_normed(at) * saved.normed(at, item);
    });
    const float mean = lp::team_sum(team, products) / static_cast<float>(saved.width);
    team.each(0, saved.width, [&](const auto& at) LOWPREC_INLINE {
      dx.from(first).put(at, (d_normed(at) - saved.normed(at, item) * mean) * saved.rstd[item]);
    });
  }
};

// A job for `sum_columns`: the gradient of the weight that the heads from `begin` to `end` share.
template <class T>
struct qk_norm_weight_gradient {
  qk_norm_forward<T> saved;
  const T* dy;
  lp::index_t begin;
  lp::index_t end;
  nn::gradient_target<float> target;

  template <class Cursor, class Lanes>
  LOWPREC_LANEWISE void add(const Cursor& at, lp::index_t row, Lanes& sum) const {
    const lp::index_t first = row * saved.all_heads();
    for (lp::index_t item = first + begin; item < first + end; ++item)
      sum = sum + at.load(dy + item * saved.width) * saved.normed(at, item);
  }
  LOWPREC_HOST_DEVICE void finish(lp::index_t column, double total) const {
    target.put_one(column, static_cast<float>(total));
  }
};

template <class P, class Exec>
class qk_norm : public nn::layer<qk_norm<P, Exec>, P, Exec> {
  using T = typename P::activation;

 public:
  static constexpr bool lends_output = true;

  // `attention` is the name of the module that has the two norms in transformers.
  qk_norm(const std::string& attention, const model_config& c, const Exec& exec)
      : qk_norm::layer(attention + ".qk_norm", exec),
        query_weight_(attention + ".q_norm.weight", {c.head_width}, exec),
        key_weight_(attention + ".k_norm.weight", {c.head_width}, exec),
        rstd_(0, exec) {
    saved_.query_heads = c.heads, saved_.key_heads = c.key_heads, saved_.width = c.head_width;
    saved_.gain_at_zero = c.type == model_config::family::gemma ? 1 : 0;
    saved_.eps = c.eps;
    query_weight_.fill(1 - saved_.gain_at_zero);
    key_weight_.fill(1 - saved_.gain_at_zero);
  }

  auto parts() { return std::tie(query_weight_, key_weight_); }

  activations<P> forward(const activations<P>& qkv) {
    const lp::index_t items = qkv.size() / saved_.width;
    const auto y = this->begin_forward(qkv, qkv.shape());
    saved_.x = this->save_input(qkv).data();
    saved_.query_weight = this->save_weights(query_weight_).data();
    saved_.key_weight = this->save_weights(key_weight_).data();
    saved_.rstd = rstd_.shaped({items}).data();
    saved_.y = y.data();
    lp::launch(this->executor(), items, saved_.width, saved_);
    return this->end_forward(y);
  }

  void propagate(const activations<P>& dy, const lp::array_view<T, 2>& dx,
                 const nn::backward_options& options) {
    const auto sum_over_heads = [&](lp::index_t begin, lp::index_t end, auto& weight) {
      const qk_norm_weight_gradient<T> job{saved_, dy.data(), begin, end,
                                           weight.target(options.weight)};
      if (!job.target.is_skipped()) this->sum_columns(dy.extent(0), saved_.width, job);
    };
    sum_over_heads(0, saved_.query_heads, query_weight_);
    sum_over_heads(saved_.query_heads, saved_.query_heads + saved_.key_heads, key_weight_);
    if (options.input == nn::write::skip) return;
    lp::launch(this->executor(), dy.size() / saved_.width, saved_.width,
               qk_norm_backward<T>{saved_, dy.data(),
                                   nn::gradient_target<T>::of(dx.data(), options.input)});
  }

 private:
  nn::parameter<lp::fp32, 1, Exec> query_weight_;
  nn::parameter<lp::fp32, 1, Exec> key_weight_;
  lp::buffer<float, Exec> rstd_;
  qk_norm_forward<T> saved_{};
};

}  // namespace finetune
