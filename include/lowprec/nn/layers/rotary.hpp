// Rotary position embeddings.
#pragma once

#include <cmath>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "lowprec/nn/layer.hpp"
#include "lowprec/ops/launch.hpp"
#include "lowprec/ops/machinery/rotation.hpp"

namespace lowprec {
namespace detail {

// An item is a row. The backward pass is the same rotation the other way.
template <class T>
struct rotary_kernel {
  const T* source;
  nn::gradient_target<T> target;
  index_t columns;
  index_t length;
  index_t heads;
  index_t half;        // of a head
  const float* table;  // each position's cosines, and then its sines
  float direction;

  template <class Team>
  LOWPREC_LANEWISE void operator()(const Team& team, index_t row) const {
    using cursor = typename Team::cursor;
    const rotation turn{table + row % length * 2 * half, half, direction};
    team.each_in_rows(heads, half, [&](index_t head) LOWPREC_INLINE {
      return
          [first = row * columns + head * 2 * half, turn, this](const cursor& at)
              LOWPREC_INLINE { turn.copy(at, source + first, target.data + first, target.adds); };
    });
    team.each(row * columns + heads * 2 * half, (row + 1) * columns,
              [&](const cursor& at) LOWPREC_INLINE { target.put(at, at.load(source), exact{}); });
  }
};

}  // namespace detail

namespace nn {

/// The angle by which each pair of a head turns from one position to the next: `theta^(-2i /
/// width)`.
inline std::vector<float> rotary_frequencies(extent head_width, float theta = 10000) {
  if (head_width < 2 || head_width % 2 != 0)
    detail::fail("rotary_frequencies", "a head's width must be even and positive, not ",
                 head_width);
  detail::check_range("rotary_frequencies", "theta", theta, theta > 0, "positive");
  std::vector<float> frequencies;
  for (index_t i = 0; i < head_width; i += 2)
    frequencies.push_back(1 /
                          std::pow(theta, static_cast<float>(i) / static_cast<float>(head_width)));
  return frequencies;
}

/// The cosines and sines of each position, for any number of layers. Copies are the same table.
template <class Exec = parallel>
class rotary_table {
 public:
  explicit rotary_table(std::vector<float> frequencies, const Exec& exec = {})
      : shared_(std::make_shared<storage>(
            storage{std::move(frequencies), buffer<float, Exec>(0, exec)})) {
    detail::check_at_least("rotary_table", "the number of frequencies", head_width() / 2, 1);
  }

  index_t head_width() const { return 2 * std::ssize(shared_->frequencies); }
  const Exec& executor() const { return shared_->values.executor(); }

  /// For `attention_options::rotary`. They are valid until somebody asks for more positions.
  array_view<const float, 2> angles(extent positions) const {
    constexpr index_t most = 1 << 24;  // up to which a float counts
    if (positions < 0 || positions > most)
      detail::fail("rotary_table", "positions go from 0 to 2^24, not to ", positions);
    const index_t known = shared_->values.size() / head_width();
    if (positions > known) compute(detail::larger(positions, detail::smaller(2 * known, most)));
    return {shared_->values.data(), {positions, head_width()}};
  }

  // The sum shows a change of the high frequencies, and the last a change of the low ones.
  LOWPREC_DETAIL_SETUP std::string description() const {
    double sum = 0;
    for (const float each : shared_->frequencies) sum += double{each};
    return detail::text_of(head_width() / 2, " with a sum of ", sum, ", down to ",
                           shared_->frequencies.back());
  }

 private:
  struct storage {
    std::vector<float> frequencies;
    buffer<float, Exec> values;
  };

  // The angles are rounded to float, as those that models were trained with.
  LOWPREC_DETAIL_SETUP void compute(index_t positions) const {
    std::vector<float> values;
    for (index_t position = 0; position < positions; ++position) {
      for (const bool is_sine : {false, true}) {
        for (const float frequency : shared_->frequencies) {
          const double angle = static_cast<float>(position) * frequency;
          values.push_back(static_cast<float>(is_sine ? std::sin(angle) : std::cos(angle)));
        }
      }
    }
    shared_->values = detail::copied(executor(), values.data(), std::ssize(values));
  }

  std::shared_ptr<storage> shared_;
};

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

  rotary_embedding(const std::string& name, extent heads, const rotary_table<Exec>& table)
      : base(name, table.executor()),
        heads_(detail::positive(name, "heads", heads)),
        table_(table) {}

  /// `x` has a row for each position of some sequences of `length`, which start at position
  /// `first`. The result is valid until the next forward.
  template <class X>
  array_view<const activation, 2> forward(const array_view<X, 2>& x, extent length,
                                          extent first = 0) {
    constexpr index_t max_position = 1 << 24;  // up to which a float counts
    detail::check_sequences(this->name(), "x", x, length);
    if (x.extent(1) / table_.head_width() < heads_)
      detail::fail(this->name(), "x ", detail::shape_text(x), " must have ", heads_, " heads of ",
                   table_.head_width());
    if (first < 0 || first > max_position - length)
      detail::fail(this->name(), "positions go from 0 to 2^24, not from ", first, " for ", length);
    const auto y = this->begin_forward(x, x.shape());
    first_ = first;
    length_ = length;
    rotate(x, {y.data(), false}, 1);
    return this->end_forward(y);
  }

  LOWPREC_DETAIL_SETUP void list_state(state_list& state) {
    state.table().add_setting(this->name() + "@heads", {detail::text_of(heads_)});
    state.table().add_setting(this->name() + "@frequencies", {table_.description()});
  }

 private:
  void propagate(const auto& dy, const auto& dx, const backward_options& options) {
    if (options.input != write::skip) rotate(dy, {dx.data(), options.input == write::add}, -1);
  }

  void rotate(const array_view<const activation, 2>& source, gradient_target<activation> target,
              float direction) const {
    launch(this->executor(), source.extent(0), source.extent(1),
           detail::rotary_kernel<activation>{
               source.data(), target, source.extent(1), length_, heads_, table_.head_width() / 2,
               &table_.angles(first_ + length_)(first_, 0), direction});
  }

  index_t heads_;
  rotary_table<Exec> table_;
  index_t first_ = 0;
  index_t length_ = 1;
};

}  // namespace nn
}  // namespace lowprec
