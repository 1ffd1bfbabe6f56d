// A table of vectors, looked up by number.
#pragma once

#include <concepts>
#include <cstdint>
#include <optional>
#include <string>
#include <type_traits>
#include <utility>

#include "lowprec/nn/layer.hpp"
#include "lowprec/nn/parameter.hpp"
#include "lowprec/ops/fill.hpp"

namespace lowprec {
namespace detail {

// A use is `entry * rows + row`. In their order, each entry's gradient is summed in one order and
// in float, which atomic additions to a narrow array would not be.
using table_use = std::uint64_t;

// An item is a row of the output. It notes its use, of the entry past the last if it counts for
// none.
template <class Index, class Weight, class T>
struct look_up_kernel {
  const Index* indices;
  const Weight* table;
  row_shape shape;
  index_t rows;
  index_t padding;  // an entry whose uses do not count, or -1
  table_use* uses;
  T* y;

  template <class Team>
  LOWPREC_LANEWISE void operator()(const Team& team, index_t row) const {
    const auto entry = static_cast<index_t>(indices[row]);
    // Only a device gets here with a wrong index. NaN then makes the step a skipped one.
    const bool is_known = entry >= 0 && entry < shape.rows;
    if (team.leads())
      uses[row] =
          static_cast<table_use>((is_known && entry != padding ? entry : shape.rows) * rows + row);
    team.each(0, shape.columns, [&](const typename Team::cursor& at) LOWPREC_INLINE {
      at.store(y + row * shape.columns,
               is_known ? at.load(table + entry * shape.columns)
                        : typename Team::lanes(lane::from_bits(0x7fc00000U)),
               nearest_even{}, saturate_keep_inf{});
    });
  }
};

// An item is a use. The first of each entry sums them all, and the others have nothing to do.
template <class T, class Gradient>
struct embedding_backward_kernel {
  const table_use* uses;  // sorted
  index_t rows;
  const T* dy;
  row_shape shape;
  nn::gradient_target<Gradient> gradient;

  template <class Team>
  LOWPREC_LANEWISE void operator()(const Team& team, index_t first) const {
    const index_t entry = static_cast<index_t>(uses[first]) / rows;
    if (entry == shape.rows || (first > 0 && row_of(first - 1, entry) >= 0)) return;
    const index_t end = end_of(entry, first);
    const index_t columns = shape.columns;
    each_in_row(team, columns, are_aligned(dy, gradient.data), [&](const auto& at) LOWPREC_INLINE {
      const auto use = [&](index_t i)
                           LOWPREC_INLINE { return at.load(dy + row_of(i, entry) * columns); };
      typename Team::lanes sum = 0.0F;
      index_t i = first;
      // Padding can be half of a batch, and a GPU would wait for each of those rows in turn.
      constexpr int together = 8;
      for (; i + together <= end; i += together)
        unroll<together>([&](int j) LOWPREC_INLINE { sum = sum + use(i + j); });
      for (; i < end; ++i) sum = sum + use(i);
      gradient.from(entry * columns).put(at, sum);
    });
  }

 private:
  LOWPREC_HOST_DEVICE index_t row_of(index_t use, index_t entry) const {
    return static_cast<index_t>(uses[use]) - entry * rows;
  }

  // A binary search, whose first probe settles it for an entry that is used once.
  LOWPREC_HOST_DEVICE index_t end_of(index_t entry, index_t first) const {
    index_t low = first + 1;
    for (index_t high = rows, middle = low; low < high; middle = (low + high) / 2)
      row_of(middle, entry) < rows ? low = middle + 1 : high = middle;
    return low;
  }
};

}  // namespace detail

namespace nn {

struct embedding_settings {
  float deviation = 1;  ///< Of the normal distribution that the weights are drawn from.
  counter seed = 0;
  std::optional<index_t> padding_idx =
      {};  ///< An entry that starts as zeros, and gets no gradient.
};

/// A row of its weights for each index.
template <class P, class Exec = parallel>
class embedding : public module<embedding<P, Exec>> {
  static_assert(detail::check_precision<P>());

 public:
  using activation = typename P::activation;

  embedding(const std::string& name, extent entries, extent width,
            const embedding_settings& settings = {}, const Exec& exec = {})
      : name_(name),
        shape_{detail::positive(name, "entries", entries),
               detail::positive(name, "the width", width)},
        weight_(name + ".weight", {entries, width}, exec),
        output_(exec),
        saved_(exec),
        uses_(0, exec),
        sorted_uses_(0, exec),
        scratch_(0, exec) {
    weight_.fill_normal(settings.deviation, settings.seed);
    weight_.record().settings["padding_idx"] =
        detail::training_setting(settings.padding_idx.value_or(-1));
    if (!settings.padding_idx) return;
    padding_ = *settings.padding_idx;
    if (padding_ < 0 || padding_ >= entries)
      detail::fail(name, "padding_idx is ", padding_, ", but there are ", entries, " entries");
    fill(exec, view(weight_.values().data() + padding_ * width, width), 0);
  }

  /// The result has shape {indices, width}, and is valid until the next forward.
  template <class Index>
  array_view<const activation, 2> forward(const array_view<Index, 1>& indices) {
    detail::check_indices(name_, executor(), "index", indices, shape_.rows, "entries");
    saved_.begin(phase::training);
    const auto y = output_.shaped({indices.size(), shape_.columns});
    detail::table_use* const uses = uses_.shaped(indices.shape()).data();
    rows_ = indices.size();
    saved_.save_weights(weight_);
    launch(executor(), rows_, shape_.columns,
           detail::look_up_kernel<std::remove_const_t<Index>, typename P::weight, activation>{
               indices.data(), std::as_const(weight_).values().data(), shape_, rows_, padding_,
               uses, y.data()});
    saved_.end();
    return y;
  }

  /// Takes the gradient of the latest output. Only the option `weight` counts.
  template <class Dy>
  void backward(const array_view<Dy, 2>& dy, const backward_options& options = {}) {
    saved_.check(name_);
    detail::check_activations<activation>(name_, executor(), "dy", dy);
    detail::check_shape(name_, "dy", dy, {rows_, shape_.columns});
    saved_.note_backward();
    const auto target = weight_.target(options.weight);
    if (target.is_skipped()) return;

    detail::table_use* const sorted = sorted_uses_.shaped({rows_}).data();
    if (rows_ > 0) {
      detail::backend<Exec>::sort(executor(), std::as_const(uses_).data(), sorted, rows_,
                                  static_cast<detail::table_use>((shape_.rows + 1) * rows_),
                                  scratch_);
    }
    if (!target.adds) fill(executor(), view(target.data, weight_.size()), 0);
    launch(executor(), rows_, shape_.columns,
           detail::embedding_backward_kernel<activation, typename P::gradient>{
               sorted, rows_, dy.data(), shape_, target});
  }

  auto parts() { return std::tie(weight_); }

  const std::string& name() const { return name_; }
  const Exec& executor() const { return uses_.executor(); }
  parameter<P, 2, Exec>& weight() { return weight_; }
  const parameter<P, 2, Exec>& weight() const { return weight_; }

 private:
  std::string name_;
  detail::row_shape shape_;
  parameter<P, 2, Exec> weight_;
  detail::pass_buffer<activation, Exec> output_;
  detail::saved_forward<activation, Exec> saved_;
  buffer<detail::table_use, Exec> uses_;
  buffer<detail::table_use, Exec> sorted_uses_;
  buffer<std::byte, Exec> scratch_;
  index_t rows_ = 0;
  index_t padding_ = -1;
};

}  // namespace nn
}  // namespace lowprec
