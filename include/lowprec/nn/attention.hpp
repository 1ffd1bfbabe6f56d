// Causal self-attention.
#pragma once

#include <cmath>
#include <string>

#include "lowprec/nn/softmax_rows.hpp"
#include "lowprec/ops/gemm.hpp"

namespace lowprec::nn {

/// `softmax(q * transposed(k) / sqrt(d)) * v` for each head, under a causal mask. It has no
/// weights: put a `linear` before it and one after. Scores are floats, so they cannot overflow
/// half.
template <class P, class Exec = parallel>
class causal_attention : public layer<causal_attention<P, Exec>, P, Exec> {
  using base = layer<causal_attention, P, Exec>;
  friend base;

 public:
  using typename base::activation;

  causal_attention(const std::string& name, extent heads, const Exec& exec = {})
      : base(name, exec),
        heads_(detail::positive(name, "heads", heads)),
        probabilities_(0, exec),
        scores_(0, exec),
        score_gradients_(0, exec) {}

  /// `x` has a row for each position of some sequences of `length`. A row is the query, the key and
  /// the value, each of them head after head. The result is a third as wide, and valid until the
  /// next forward.
  template <class X>
  array_view<const activation, 2> forward(const array_view<X, 2>& x, extent length) {
    if (x.extent(0) % detail::positive(this->name(), "the length", length) != 0 ||
        x.extent(1) % 3 != 0 || x.extent(1) / 3 % heads_ != 0 || x.extent(1) == 0) {
      detail::fail(this->name(), "x ", detail::shape_text(x), " must have whole sequences of ",
                   length, " rows, and 3 equal parts for each of ", heads_, " heads");
    }
    const auto y = this->begin_forward(x, {x.extent(0), x.extent(1) / 3});
    x_ = this->save_input(x);
    length_ = length;
    probabilities_.shaped({heads_, x.extent(0), length_});

    const Exec& exec = this->executor();
    for_each_slice([&](const slice& part) {
      const auto scores = scores_.shaped(part.probabilities.shape());
      gemm(exec, part.of(x_, query), transposed(part.of(x_, key)), scores, axpby{.alpha = scale()});
      launch(exec, part.sequences * length_, length_,
             detail::softmax_kernel<float, activation>{scores.data(), part.probabilities.data(),
                                                       length_, true});
      gemm(exec, part.probabilities, part.of(x_, value), part.of(y));
    });
    return this->end_forward(y);
  }

 private:
  enum third { query, key, value };

  // One head of some sequences.
  struct slice {
    index_t first_sequence;
    index_t sequences;
    index_t head;
    index_t heads;
    index_t width;
    array_view<activation, 3> probabilities;

    template <class T>
    array_view<T, 3> of(const array_view<T, 2>& rows, index_t which = 0) const {
      const index_t length = probabilities.extent(1);
      const index_t stride = rows.extent(1);
      return {rows.data() + first_sequence * length * stride + (which * heads + head) * width,
              {sequences, length, width},
              {length * stride, stride, 1}};
    }
  };

  index_t head_width() const { return x_.extent(1) / 3 / heads_; }
  float scale() const { return 1 / std::sqrt(static_cast<float>(head_width())); }

  template <class F>
  void for_each_slice(const F& f) {
    // The scratch does not grow with the batch. On a CPU it stays in L2; a GPU needs more to be
    // busy.
    constexpr index_t max_scores = index_t{1} << (detail::backend<Exec>::is_host_memory ? 16 : 24);
    const index_t all = x_.extent(0) / length_;
    const index_t most = detail::larger(max_scores / length_ / length_, 1);
    for (index_t first = 0; first < all; first += most) {
      const index_t count = detail::smaller(all - first, most);
      for (index_t head = 0; head < heads_; ++head) {
        activation* const own = probabilities_.data() + (head * all + first) * length_ * length_;
        f(slice{first, count, head, heads_, head_width(), {own, {count, length_, length_}}});
      }
    }
  }

  void propagate(const array_view<const activation, 2>& dy, const array_view<activation, 2>& dx,
                 const backward_options& options) {
    if (options.input == write::skip) return;
    const Exec& exec = this->executor();
    const axpby write_mode{.beta = options.input == write::add ? 1.0F : 0.0F};
    for_each_slice([&](const slice& part) {
      const auto d_probabilities = scores_.shaped(part.probabilities.shape());
      const auto d_scores = score_gradients_.shaped(part.probabilities.shape());
      gemm(exec, transposed(part.probabilities), part.of(dy), part.of(dx, value), write_mode);
      gemm(exec, part.of(dy), transposed(part.of(x_, value)), d_probabilities);
      launch(exec, part.sequences * length_, length_,
             detail::softmax_backward_kernel<float, activation>{part.probabilities.data(),
                                                                d_probabilities.data(),
                                                                {d_scores.data(), false},
                                                                length_,
                                                                scale()});
      gemm(exec, d_scores, part.of(x_, key), part.of(dx, query), write_mode);
      gemm(exec, transposed(d_scores), part.of(x_, query), part.of(dx, key), write_mode);
    });
  }

  index_t heads_;
  index_t length_ = 1;
  array_view<const activation, 2> x_;
  buffer<activation, Exec> probabilities_;  // saved for the backward
  buffer<float, Exec> scores_;
  buffer<activation, Exec> score_gradients_;
};

}  // namespace lowprec::nn
