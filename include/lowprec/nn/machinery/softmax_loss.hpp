// The cross-entropy of rows of logits, which may come a few columns at a time.
#pragma once

#include <cfloat>
#include <cmath>
#include <type_traits>

#include "lowprec/core/buffer.hpp"
#include "lowprec/ops/launch.hpp"
#include "lowprec/ops/machinery/checks.hpp"
#include "lowprec/ops/machinery/softmax_rows.hpp"

namespace lowprec {

namespace nn {

struct cross_entropy_settings {
  extent ignore_index = -100;  ///< Rows with this label count for nothing.
  float label_smoothing = 0;   ///< The share of the target that is spread over all classes.
};

}  // namespace nn

namespace detail {

// What is known of a row, from the columns so far.
struct softmax_row {
  static constexpr index_t ignored = -1;

  index_t label;
  float largest = -FLT_MAX;
  float sum = 0;                   // of e^(logit - largest)
  float target = 0;                // the label's logit
  float before_target = -FLT_MAX;  // the largest to its left, if the label can be correct
  double total = 0;                // of the logits, under label smoothing
};

template <class Label>
struct take_labels_body {
  const Label* labels;
  index_t classes;
  index_t ignore_index;
  softmax_row* rows;

  template <class Team>
  LOWPREC_LANEWISE void operator()(const Team& team, index_t begin, index_t end) const {
    team.each_index(end - begin, [&](index_t i) LOWPREC_INLINE {
      const auto label = static_cast<index_t>(labels[begin + i]);
      softmax_row row{label == ignore_index ? softmax_row::ignored : label};
      // Only a device gets here with a wrong label. NaN then makes the step a skipped one.
      if (label != ignore_index && (label < 0 || label >= classes))
        row = {0, -FLT_MAX, lane::from_bits(0x7fc00000U)};
      rows[begin + i] = row;
    });
  }
};

// Columns `first` to `first + columns - 1` of every row.
template <class T>
struct logit_chunk {
  const T* values;
  index_t first;
  index_t columns;
};

template <class T>
struct softmax_rows_kernel {
  logit_chunk<T> logits;
  bool smooths;
  softmax_row* rows;

  template <class Team>
  LOWPREC_LANEWISE void operator()(const Team& team, index_t number) const {
    softmax_row row = rows[number];
    if (row.label == softmax_row::ignored) return;
    const index_t columns = logits.columns;
    const T* const x = logits.values + number * columns;
    const index_t place = row.label - logits.first;
    const float largest = lane::max(largest_in(team, x, columns), row.largest);
    if (place >= columns) {
      row.before_target = largest;
    } else if (place >= 0) {
      row.target = float{x[place]};
      // Only a label that has the largest logit can tie with another.
      if (row.target >= largest)
        row.before_target = lane::max(largest_in(team, x, place), row.before_target);
    }
    row.sum = row.sum * exp_of_nonpositive(row.largest - largest) +
              sum_of_exponentials(team, x, columns, largest);
    row.largest = largest;
    if (smooths) {
      typename Team::lanes sums = 0.0F;
      team.each(0, columns,
                [&](const typename Team::cursor& at) LOWPREC_INLINE { sums = sums + at.load(x); });
      row.total += double{team_sum(team, sums)};
    }
    if (team.leads()) rows[number] = row;
  }
};

struct loss_total {
  double loss = 0;
  index_t correct = 0;
  index_t counted = 0;

  LOWPREC_HOST_DEVICE friend loss_total operator+(const loss_total& a, const loss_total& b) {
    return {a.loss + b.loss, a.correct + b.correct, a.counted + b.counted};
  }
};

struct loss_summary {
  float mean;
  index_t correct;
  index_t counted;
};

struct loss_summary_kernel {
  const softmax_row* rows;
  index_t count;
  index_t classes;
  float smoothing;
  loss_summary* summary;

  LOWPREC_HOST_DEVICE loss_total of(const softmax_row& row) const {
    if (row.label == softmax_row::ignored) return {};
    const double expected = (1 - double{smoothing}) * double{row.target} +
                            double{smoothing} * row.total / static_cast<double>(classes);
    const bool is_correct =
        !lane::is_nan(row.sum) && row.target >= row.largest && row.target > row.before_target;
    return {double{row.largest} - expected + std::log(double{row.sum}), is_correct ? 1 : 0, 1};
  }

  template <class Team>
  LOWPREC_LANEWISE void operator()(const Team& team, index_t /*item*/) const {
    loss_total share;
    team.each_index(count, [&](index_t i) LOWPREC_INLINE { share = share + of(rows[i]); });
    const loss_total all = team.reduce(share, plus{});
    if (!team.leads()) return;
    *summary = {static_cast<float>(all.loss / static_cast<double>(larger(all.counted, 1))),
                all.correct, all.counted};
  }
};

template <class Logit, class T>
struct softmax_gradient_kernel {
  // Most classes of a large vocabulary are improbable enough to give subnormal products.
  static constexpr bool may_flush_subnormals = true;

  logit_chunk<Logit> logits;
  const softmax_row* rows;
  const loss_summary* summary;
  float on_label;  // the target distribution is this, and `on_each` everywhere
  float on_each;
  float factor;
  const float* scale;  // a further factor, unless it is null
  T* gradient;

  template <class Team>
  LOWPREC_LANEWISE void operator()(const Team& team, index_t number) const {
    const softmax_row row = rows[number];
    const index_t offset = number * logits.columns;
    const float share = factor / static_cast<float>(larger(summary->counted, 1));
    const float weight = scale == nullptr ? share : share * *scale;
    const float inverse = 1 / row.sum;
    const bool is_aligned = are_aligned(logits.values, gradient);
    each_in_row(team, logits.columns, is_aligned, [&](const auto& at) LOWPREC_INLINE {
      if (row.label == softmax_row::ignored) return at.store(gradient + offset, 0.0F, exact{});
      const auto p =
          exp_of_nonpositive(at.load(logits.values + offset) - row.largest) * inverse - on_each;
      at.store(gradient + offset,
               lane::select(at.is(row.label - logits.first), p - on_label, p) * weight);
    });
  }
};

// What the two losses over labels share.
template <class Exec>
class softmax_loss {
 public:
  /// The latest loss, which no scale touches. It is 0 if no row counts.
  float value() const { return fetch(executor(), value_ptr()); }
  const float* value_ptr() const { return &summary_.data()->mean; }
  /// In how many rows the label had the first of the largest logits.
  index_t correct() const { return fetch(executor(), &summary_.data()->correct); }
  /// How many rows were not ignored.
  index_t counted() const { return fetch(executor(), &summary_.data()->counted); }

  const Exec& executor() const { return rows_.executor(); }

 protected:
  softmax_loss(std::string_view name, const nn::cross_entropy_settings& settings, const Exec& exec)
      : settings_(settings), rows_(0, exec), summary_(1, exec) {
    const float smoothing = settings.label_smoothing;
    check_range(name, "label_smoothing", smoothing, smoothing >= 0 && smoothing <= 1,
                "from 0 to 1");
  }

  index_t ignore_index() const { return settings_.ignore_index; }
  void reserve_rows(index_t count) { rows_.shaped({count}); }

  template <class Label>
  void check_labels(std::string_view name, const array_view<Label, 1>& labels, index_t rows,
                    index_t classes) const {
    check_shape(name, "labels", labels, {rows});
    check_indices(name, executor(), "label", labels, classes, "classes", settings_.ignore_index);
  }

  template <class Label>
  void take_labels(const array_view<Label, 1>& labels, index_t classes) {
    count_ = labels.size();
    classes_ = classes;
    launch_ranges(
        executor(), count_,
        take_labels_body<std::remove_const_t<Label>>{labels.data(), classes, settings_.ignore_index,
                                                     rows_.shaped({count_}).data()});
  }

  template <class Logit>
  void take_logits(const logit_chunk<Logit>& logits) {
    launch(executor(), count_, logits.columns,
           softmax_rows_kernel<Logit>{logits, settings_.label_smoothing > 0, rows_.data()});
  }

  void summarize() {
    launch(executor(), 1, count_,
           loss_summary_kernel{rows_.data(), count_, larger(classes_, 1), settings_.label_smoothing,
                               summary_.data()});
  }

  template <class Logit, class T>
  void find_gradient(const logit_chunk<Logit>& logits, float factor, const float* scale,
                     T* gradient) const {
    const float smoothing = settings_.label_smoothing;
    launch(executor(), count_, logits.columns,
           softmax_gradient_kernel<Logit, T>{logits, rows_.data(), summary_.data(), 1 - smoothing,
                                             smoothing / static_cast<float>(larger(classes_, 1)),
                                             factor, scale, gradient});
  }

 private:
  nn::cross_entropy_settings settings_;
  buffer<softmax_row, Exec> rows_;
  buffer<loss_summary, Exec> summary_;
  index_t count_ = 0;
  index_t classes_ = 0;
};

}  // namespace detail

}  // namespace lowprec
