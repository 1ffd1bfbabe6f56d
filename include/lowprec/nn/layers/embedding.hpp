// A table of vectors, looked up by number.
#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <type_traits>
#include <utility>

#include "lowprec/nn/layer.hpp"
#include "lowprec/nn/parameter.hpp"
#include "lowprec/ops/embedding.hpp"

namespace lowprec::nn {

struct embedding_settings {
  float deviation = 1;  ///< Of the normal distribution that the weights are drawn from.
  counter seed = 0;
  std::optional<index_t> padding_idx = {};  ///< An entry that starts as zeros, and is not trained.
};

/// A row of its weights for each index.
template <class P, class Exec = parallel>
class embedding : public module<embedding<P, Exec>> {
  static_assert(detail::check_precision<P>());

 public:
  using activation = typename P::activation;

  LOWPREC_DETAIL_SETUP embedding(const std::string& name, extent entries, extent width,
                                 const embedding_settings& settings = {}, const Exec& exec = {})
      : name_(name),
        weight_(name + ".weight",
                {detail::positive(name, "entries", entries),
                 detail::positive(name, "the width", width)},
                exec),
        padding_(detail::checked_padding(name, settings.padding_idx, entries)),
        output_(exec),
        saved_(exec),
        uses_(0, exec),
        workspace_(0, exec) {
    weight_.fill_normal(settings.deviation, settings.seed);
    weight_.record().settings["padding_idx"] = detail::training_setting(padding_);
    if (padding_ >= 0) fill(exec, view(weight_.values().data() + padding_ * width, width), 0);
  }

  /// The result has shape {indices, width}, and is valid until the next forward.
  template <class Index>
  array_view<const activation, 2> forward(const array_view<Index, 1>& indices) {
    const auto [entries, width] = weight_.shape();
    detail::check_indices(name_, executor(), "index", indices, entries, "entries");
    saved_.begin(phase::training);
    rows_ = indices.size();
    const auto y = output_.shaped({rows_, width});
    saved_.save_weights(weight_);
    // It saves the uses, because the caller may change the indices before the backward.
    launch(executor(), rows_, width,
           detail::look_up_kernel<std::remove_const_t<Index>, typename P::weight, activation>{
               {indices.data(), rows_, entries, padding_, uses_.shaped({rows_}).data()},
               std::as_const(weight_).values().data(),
               width,
               y.data()});
    saved_.end();
    return y;
  }

  /// Takes the gradient of the latest output. Of the options, it reads only `weight`.
  template <class Dy>
  void backward(const array_view<Dy, 2>& dy, const backward_options& options = {}) {
    saved_.check(name_);
    detail::check_activations<activation>(name_, executor(), "dy", dy);
    detail::check_shape(name_, "dy", dy, {rows_, weight_.shape()[1]});
    saved_.note_backward();
    const auto d_table = weight_.target(options.weight);
    if (d_table.is_skipped()) return;
    detail::run_embedding_backward(executor(), rows_, dy.data(), {weight_.shape()[0], dy.extent(1)},
                                   d_table, workspace_,
                                   [&](auto* /*room*/) { return uses_.data(); });
  }

  auto parts() { return std::tie(weight_); }

  const std::string& name() const { return name_; }
  const Exec& executor() const { return uses_.executor(); }
  parameter<P, 2, Exec>& weight() { return weight_; }
  const parameter<P, 2, Exec>& weight() const { return weight_; }

 private:
  std::string name_;
  parameter<P, 2, Exec> weight_;
  index_t padding_;
  detail::pass_buffer<activation, Exec> output_;
  detail::saved_forward<activation, Exec> saved_;
  buffer<detail::table_use, Exec> uses_;
  buffer<std::byte, Exec> workspace_;
  index_t rows_ = 0;
};

}  // namespace lowprec::nn
