// Rotary position embeddings as a layer.
#pragma once

#include <string>

#include "lowprec/nn/layer.hpp"
#include "lowprec/ops/rotary.hpp"

namespace lowprec::nn {

using lowprec::rotary_frequencies;
using lowprec::rotary_table;

/// Turns the first `heads` heads of each row by their position, and passes the rest on. In a row of
/// queries, keys and values, those are the queries' and the keys'. An element pairs with the one
/// half a head further, as in transformers.
template <class P, class Exec = parallel>
class rotary_embedding : public layer<rotary_embedding<P, Exec>, P, Exec> {
  using base = layer<rotary_embedding, P, Exec>;
  friend base;

 public:
  using typename base::activation;
  static constexpr bool lends_output = true;

  LOWPREC_DETAIL_SETUP rotary_embedding(const std::string& name, extent heads,
                                        const rotary_table<Exec>& table)
      : base(name, table.executor()),
        heads_(detail::positive(name, "heads", heads)),
        table_(table) {}

  /// `x` has a row for each position of some sequences of `length`, which start at position
  /// `first`. The result is valid until the next forward.
  template <class X>
  array_view<const activation, 2> forward(const array_view<X, 2>& x, extent length,
                                          extent first = 0) {
    detail::check_sequences(this->name(), x, length);
    detail::check_room_for_heads(this->name(), "x", x.extent(1), heads_, table_.head_width());
    if (first < 0 || first > rotary_table<Exec>::max_positions - length)
      detail::fail(this->name(), length, " positions from ", first,
                   " on must lie within 0 to 2^24");
    const auto y = this->begin_forward(x, x.shape());
    first_ = first;
    length_ = length;
    turn(x, {y.data(), false}, false);
    return this->end_forward(y);
  }

  LOWPREC_DETAIL_SETUP void list_state(state_list& state) {
    state.table().add_setting(this->name() + "@heads", {detail::text_of(heads_)});
    state.table().add_setting(this->name() + "@frequencies", {table_.description()});
  }

 private:
  void propagate(const auto& dy, const auto& dx, const backward_options& options) {
    if (options.input != write::skip) turn(dy, {dx.data(), options.input == write::add}, true);
  }

  void turn(const auto& rows, gradient_target<activation> target, bool is_backward) const {
    detail::run_rotary(this->executor(), detail::row_shape::of(rows), rows.data(), target,
                       table_.angles(first_ + length_), first_, length_, heads_, is_backward);
  }

  index_t heads_;
  rotary_table<Exec> table_;
  index_t first_ = 0;
  index_t length_ = 1;
};

}  // namespace lowprec::nn
