// Rotary position embeddings, and the table of their angles.
#pragma once

#include <cmath>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "lowprec/core/buffer.hpp"
#include "lowprec/ops/machinery/dense_arguments.hpp"
#include "lowprec/ops/machinery/rotation.hpp"
#include "lowprec/ops/machinery/rows.hpp"

namespace lowprec {

/// The angle by which pair `i` of a head turns at each position: `theta^(-2i / head_width)`.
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

/// The cosines and sines of each position. Copies share one table, so all layers can use it.
template <class Exec = parallel>
class rotary_table {
 public:
  static constexpr index_t max_positions = 1 << 24;  // a float counts exactly up to this

  explicit rotary_table(std::vector<float> frequencies, const Exec& exec = {})
      : shared_(std::make_shared<storage>(
            storage{std::move(frequencies), buffer<float, Exec>(0, exec)})) {
    detail::check_at_least("rotary_table", "the number of frequencies", head_width() / 2, 1);
  }

  index_t head_width() const { return 2 * std::ssize(shared_->frequencies); }
  const Exec& executor() const { return shared_->values.executor(); }

  /// For `rotary` and `attention`. They are valid until a later call asks for more positions.
  array_view<const float, 2> angles(extent positions) const {
    if (positions < 0 || positions > max_positions)
      detail::fail("rotary_table", "the number of positions must be from 0 to 2^24, not ",
                   positions);
    const index_t known = shared_->values.size() / head_width();
    if (positions > known)
      compute(detail::larger(positions, detail::smaller(2 * known, max_positions)));
    return {shared_->values.data(), {positions, head_width()}};
  }

  // For checkpoints. The sum shows a change in the high frequencies, and the last one in the low.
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

  // The angles are rounded to float, because models were trained with such angles.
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

struct rotary_options {
  extent first_position = 0;         ///< Of each sequence. Behind a cache, the cache's length.
  std::optional<extent> heads = {};  ///< Turns only the first heads, and copies the rest.
};

namespace detail {

// An item is a row. The backward pass is the same rotation the other way.
template <class T>
struct rotary_kernel {
  const T* source;
  gradient_target<T> target;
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

// The rows are sequences of `length` positions, each of which starts at the position `first`.
template <class Exec, class T>
void run_rotary(const Exec& exec, row_shape shape, const T* source, gradient_target<T> target,
                const input<float>& angles, index_t first, index_t length, index_t heads,
                bool is_backward) {
  const index_t width = angles.extent(1);
  launch(exec, shape.rows, shape.columns,
         rotary_kernel<T>{source, target, shape.columns, length, heads, width / 2,
                          angles.data() + first * width, is_backward ? -1.0F : 1.0F});
}

inline void check_room_for_heads(std::string_view name, std::string_view array, index_t columns,
                                 index_t heads, index_t width) {
  check_at_least(name, "heads", heads, 0);
  if (heads > columns / width)
    fail(name, array, " has ", columns, " columns, too few for ", heads, " heads of ", width);
}

template <class T, std::size_t Rank, class Exec>
void checked_rotary(const Exec& exec, const input<T, Rank>& source, const auto& target,
                    const input<float>& angles, const rotary_options& options, bool is_backward) {
  static_assert(Rank == 3 || Rank == 4,
                "lowprec: rotary takes {sequences, positions, heads, width}, or {sequences, "
                "positions, columns}");
  check_element_types<T>();
  const std::string_view name = is_backward ? "rotary_backward" : "rotary";
  const char* const from = is_backward ? "dy" : "x";
  const auto [positions, width] = angles.shape();
  const index_t first = options.first_position;
  const index_t length = source.extent(1);
  const index_t columns = source.extent(2) * (Rank == 4 ? source.extent(Rank - 1) : 1);
  if (width < 2 || width % 2 != 0 || (Rank == 4 && width != source.extent(Rank - 1)))
    fail(name, "the angles ", shape_text(angles),
         " must have a head's width as their last axis, and that width must be even");
  if (first < 0 || first > positions - length)
    fail(name, "the angles ", shape_text(angles), " must have a row for each of ", length,
         " positions from ", first, " on");
  const index_t heads = options.heads.value_or(ceil_div(columns, width));
  check_room_for_heads(name, from, columns, heads, width);
  dense_arguments call(name, exec);
  call.reads(from, source);
  call.reads("the angles", angles);
  if (!call.writes(is_backward ? "dx" : "y", target, source.shape(), {from})) return;
  run_rotary(exec, {source.extent(0) * length, columns}, source.data(),
             gradient_view(target).target(), angles, first, length, heads, is_backward);
}

}  // namespace detail

/// Turns each head by the angles of its position. `x` is {sequences, positions, heads, width}, or
/// has the last two axes joined. The arrays are contiguous, and `y` may be `x`.
template <class Exec, class T, std::size_t Rank>
void rotary(const Exec& exec, const detail::input<T, Rank>& x, const array_view<T, Rank>& y,
            const array_view<const float, 2>& angles, const rotary_options& options = {}) {
  detail::checked_rotary<T, Rank>(exec, x, y, angles, options, false);
}

/// It takes the forward's angles and options. `dx` may be `dy`.
template <class Exec, class Dy, std::size_t Rank, class T = std::remove_const_t<Dy>>
void rotary_backward(const Exec& exec, const array_view<Dy, Rank>& dy,
                     const detail::gradient_of<T, Rank>& dx,
                     const array_view<const float, 2>& angles, const rotary_options& options = {}) {
  detail::checked_rotary<T, Rank>(exec, dy, dx, angles, options, true);
}

}  // namespace lowprec
