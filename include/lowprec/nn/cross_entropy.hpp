// Softmax and cross-entropy in one, with fp32 statistics.
#pragma once

#include <cmath>
#include <concepts>
#include <cstdint>

#include "lowprec/core/buffer.hpp"
#include "lowprec/nn/loss.hpp"
#include "lowprec/nn/softmax_rows.hpp"
#include "lowprec/ops/checks.hpp"
#include "lowprec/ops/launch.hpp"
#include "lowprec/train/precision.hpp"

namespace lowprec {
namespace detail {

struct loss_total {
  double loss = 0;
  index_t correct = 0;

  LOWPREC_HOST_DEVICE friend loss_total operator+(const loss_total& a, const loss_total& b) {
    return {a.loss + b.loss, a.correct + b.correct};
  }
};

struct softmax_row {
  float largest;
  float sum;  // of e^(logit - largest)
  index_t label;
  loss_total own;
};

template <class T, class Label>
struct softmax_rows_kernel {
  const T* logits;
  const Label* labels;
  index_t classes;
  softmax_row* rows;

  template <class Team>
  LOWPREC_LANEWISE void operator()(const Team& team, index_t row) const {
    const T* x = logits + row * classes;
    const auto label = static_cast<index_t>(labels[row]);
    // Only a device gets here with a wrong label. NaN then makes the step a skipped one.
    const bool is_known = label >= 0 && label < classes;
    const float target = is_known ? static_cast<float>(x[label]) : lane::from_bits(0x7fc00000U);

    const float before = largest_in(team, x, is_known ? label : 0);
    const float largest = largest_in(team, x, classes);
    const float sum = is_known ? sum_of_exponentials(team, x, classes, largest) : target;

    if (!team.leads()) return;
    const double loss = double{largest} - double{target} + std::log(double{sum});
    const bool correct = !lane::is_nan(sum) && target >= largest && target > before;
    rows[row] = {largest, sum, label, {loss, correct ? 1 : 0}};
  }
};

struct loss_summary {
  float mean;
  index_t correct;
};

struct loss_summary_kernel {
  const softmax_row* rows;
  index_t count;
  loss_summary* summary;

  template <class Team>
  LOWPREC_LANEWISE void operator()(const Team& team, index_t /*item*/) const {
    loss_total share;
    team.each_index(count, [&](index_t i) LOWPREC_INLINE { share = share + rows[i].own; });
    const loss_total all = team.reduce(share, plus{});
    if (!team.leads()) return;
    *summary = {static_cast<float>(all.loss / static_cast<double>(larger(count, 1))), all.correct};
  }
};

template <class T>
struct softmax_gradient_kernel {
  const T* logits;
  const softmax_row* rows;
  index_t classes;
  float factor;
  const float* scale;  // a further factor, unless it is null
  T* gradient;

  template <class Team>
  LOWPREC_LANEWISE void operator()(const Team& team, index_t row) const {
    const softmax_row found = rows[row];
    const float weight = scale == nullptr ? factor : factor * *scale;
    team.each(0, classes, [&](const typename Team::cursor& at) LOWPREC_INLINE {
      const auto p =
          exp_of_nonpositive(at.load(logits + row * classes) - found.largest) / found.sum;
      at.store(gradient + row * classes, lane::select(at.is(found.label), p - 1.0F, p) * weight);
    });
  }
};

}  // namespace detail

namespace nn {

/// The mean over rows of `-log(softmax(logits)[label])`.
template <class P, class Exec = parallel>
class cross_entropy : public detail::loss_function<cross_entropy<P, Exec>, P, Exec> {
  using base = detail::loss_function<cross_entropy, P, Exec>;
  friend base;

 public:
  using typename base::activation;

  explicit cross_entropy(const Exec& exec = {})
      : base(exec), rows_(0, exec), summary_(1, exec), gradient_(0, exec) {}

  /// `logits` has shape {rows, classes}. `labels` holds one integer for each row.
  template <class Logit, class Label>
  void forward(const array_view<Logit, 2>& logits, const array_view<Label, 1>& labels) {
    const index_t count = logits.extent(0);
    const index_t classes = logits.extent(1);
    detail::check_activations<activation>(name, executor(), "logits", logits);
    detail::check_shape(name, "labels", labels, {count});
    detail::check_indices(name, executor(), "label", labels, classes, "classes");

    this->saved().begin(phase::training);
    detail::softmax_row* const rows = rows_.shaped({count}).data();
    logits_ = this->saved().save_input(array_view<const activation, 2>(logits));
    launch(executor(), count, classes,
           detail::softmax_rows_kernel<activation, std::remove_const_t<Label>>{
               logits.data(), labels.data(), classes, rows});
    launch(executor(), 1, count, detail::loss_summary_kernel{rows, count, summary_.data()});
    this->saved().end();
  }

  /// The latest loss, which no scale touches. It is 0 for no rows.
  float value() const { return detail::fetch(executor(), value_ptr()); }
  const float* value_ptr() const { return &summary_.data()->mean; }

  /// In how many rows the label had the first of the largest logits.
  index_t correct() const { return detail::fetch(executor(), &summary_.data()->correct); }

 private:
  static constexpr const char* name = "cross_entropy";

  const Exec& executor() const { return rows_.executor(); }

  array_view<const activation, 2> gradient(float factor, const float* scale) {
    const auto result = gradient_.shaped(logits_.shape());
    const index_t count = logits_.extent(0);
    launch(executor(), count, logits_.extent(1),
           detail::softmax_gradient_kernel<activation>{
               logits_.data(), rows_.data(), logits_.extent(1),
               factor / static_cast<float>(detail::larger(count, 1)), scale, result.data()});
    return result;
  }

  buffer<detail::softmax_row, Exec> rows_;
  buffer<detail::loss_summary, Exec> summary_;
  buffer<activation, Exec> gradient_;
  array_view<const activation, 2> logits_;
};

}  // namespace nn
}  // namespace lowprec
