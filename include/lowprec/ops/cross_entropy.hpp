// Softmax and cross-entropy in one, with fp32 statistics.
#pragma once

#include <string_view>
#include <type_traits>

#include "lowprec/core/buffer.hpp"
#include "lowprec/ops/loss/kernels.hpp"
#include "lowprec/ops/machinery/dense_arguments.hpp"

namespace lowprec {

struct cross_entropy_options {
  extent ignore_index = -100;  ///< Rows with this label count for nothing.
  float label_smoothing = 0;   ///< The share of the target that is spread over all classes.
};

/// What one forward writes: the loss, the counts, and all that its backward needs. It grows to the
/// largest batch that it has held. The members that return a number wait for the executor.
template <class Exec = parallel>
class saved_cross_entropy {
 public:
  explicit saved_cross_entropy(const Exec& exec = {}) : memory_(0, exec), summary_(1, exec) {}

  /// The loss, without the loss scale. It is 0 if all rows are ignored.
  float value() const { return detail::fetch(executor(), value_ptr()); }
  index_t correct() const { return detail::fetch(executor(), &summary_ptr()->correct); }
  index_t counted() const { return detail::fetch(executor(), &summary_ptr()->counted); }
  /// These two are in the executor's memory, at an address that never changes.
  const loss_summary* summary_ptr() const { return summary_.data(); }
  const float* value_ptr() const { return &summary_ptr()->mean; }

  const Exec& executor() const { return memory_.executor(); }

  // The rest is for the library. These are the steps of a pass.

  // Only the first `kept` of the rows that this returns get logits.
  detail::softmax_row* begin(index_t rows, index_t classes, index_t kept, float smoothing) {
    rows_ = rows, classes_ = classes, kept_ = kept, smoothing_ = smoothing;
    return memory_.shaped({rows}).data();
  }

  template <class Logit>
  void take_logits(const Exec& exec, const detail::logit_chunk<Logit>& logits) {
    launch(exec, kept_, logits.columns,
           detail::softmax_rows_kernel<Logit>{logits, smoothing_ > 0, memory_.data()});
  }

  void summarize(const Exec& exec) {
    launch(exec, 1, kept_,
           detail::loss_summary_kernel{memory_.data(), kept_, detail::larger(classes_, 1),
                                       smoothing_, summary_.data()});
  }

  void check_backward(std::string_view name, const Exec& exec, index_t rows, index_t classes,
                      const gradient_scale& scale) const {
    if (rows != rows_ || classes != classes_)
      detail::fail(name, "the arguments have ", rows, " rows and ", classes,
                   " classes, but the saved forward has ", rows_, " and ", classes_);
    detail::check_one_stream(name, exec, executor());
    detail::check_reach(name, exec, "the scale", scale.pointer);
  }

  template <class Logit, class T>
  void run_backward(const Exec& exec, const detail::logit_chunk<Logit>& logits,
                    const gradient_scale& scale, detail::gradient_target<T> gradient) const {
    const float on_each = smoothing_ / static_cast<float>(detail::larger(classes_, 1));
    launch(exec, kept_, logits.columns,
           detail::softmax_gradient_kernel<Logit, T>{logits, memory_.data(), summary_ptr(),
                                                     1 - smoothing_, on_each, scale, gradient});
  }

 private:
  buffer<detail::softmax_row, Exec> memory_;
  buffer<loss_summary, Exec> summary_;
  index_t rows_ = 0;
  index_t classes_ = 0;
  index_t kept_ = 0;
  float smoothing_ = 0;
};

namespace detail {

template <class Exec, class Label>
label_reader<std::remove_const_t<Label>> checked_labels(std::string_view name, const Exec& exec,
                                                        const array_view<Label, 1>& labels,
                                                        index_t rows, index_t classes,
                                                        const auto& options) {
  check_fraction(name, "label_smoothing", options.label_smoothing);
  check_shape(name, "labels", labels, {rows});
  check_indices(name, exec, "label", labels, classes, "classes", options.ignore_index);
  return {labels.data(), classes, options.ignore_index};
}

template <class Exec, class Logit, class Label>
void run_cross_entropy(const Exec& exec, row_shape shape, const Logit* logits,
                       const label_reader<Label>& labels, float smoothing,
                       saved_cross_entropy<Exec>& saved) {
  softmax_row* const statistics = saved.begin(shape.rows, shape.columns, shape.rows, smoothing);
  launch_ranges(exec, shape.rows, start_rows_body<Label>{labels, statistics});
  saved.take_logits(exec, logit_chunk<Logit>{logits, 0, shape.columns});
  saved.summarize(exec);
}

}  // namespace detail

/// The mean over rows of `-log(softmax(logits)[label])`. `logits` has shape {rows, classes}, and
/// `labels` holds one integer for each row. Both are contiguous.
template <class Exec, class Logit, class Label>
void cross_entropy(const Exec& exec, const array_view<Logit, 2>& logits,
                   const array_view<Label, 1>& labels, saved_cross_entropy<Exec>& saved,
                   const cross_entropy_options& options = {}) {
  constexpr std::string_view name = "cross_entropy";
  detail::check_element_types<float, Logit>();
  detail::check_one_stream(name, exec, saved.executor());
  detail::dense_arguments(name, exec).reads("logits", logits);
  const auto [rows, classes] = logits.shape();
  const auto reader = detail::checked_labels(name, exec, labels, rows, classes, options);
  detail::run_cross_entropy(exec, {rows, classes}, logits.data(), reader, options.label_smoothing,
                            saved);
}

/// The gradient of `scale` times the loss. `d_logits` is a view or a `gradient_view` of any element
/// type, and may be `logits` itself.
template <class Exec, class Logit, class Gradient = gradient_view<float, 2>>
void cross_entropy_backward(const Exec& exec, const array_view<Logit, 2>& logits,
                            const saved_cross_entropy<Exec>& saved, const gradient_scale& scale,
                            const Gradient& d_logits) {
  constexpr std::string_view name = "cross_entropy_backward";
  detail::check_element_types<typename Gradient::element_type, Logit>();
  const gradient_view output(d_logits);
  const auto [rows, classes] = logits.shape();
  saved.check_backward(name, exec, rows, classes, scale);
  detail::dense_arguments call(name, exec);
  call.reads("logits", logits);
  if (!call.writes("d_logits", output, logits.shape(), {"logits"})) return;
  saved.run_backward(exec,
                     detail::logit_chunk<std::remove_const_t<Logit>>{logits.data(), 0, classes},
                     scale, output.target());
}

}  // namespace lowprec
