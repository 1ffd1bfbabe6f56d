// What positions decide: which keys a query sees, and the angle by which a head turns.
#pragma once

#include <cstdint>

#include "lowprec/ops/attention/arguments.hpp"
#include "lowprec/ops/machinery/rotation.hpp"

namespace lowprec::detail {

struct position_range {
  index_t begin;
  index_t end;
};

// The sequences that lie end to end in the rows of a batch. Each row starts a new one.
struct packing {
  const std::int32_t* offsets;
  index_t count;
  index_t row_length;

  template <class T>
  static packing of(const attention_inputs<T>& in) {
    return {in.options.offsets.data(), in.options.offsets.size(), in.keys()};
  }

  // Whatever the offsets hold, this lies within the row, and does not begin after `position`.
  LOWPREC_HOST_DEVICE position_range sequence_around(index_t row, index_t position) const {
    const index_t first = row * row_length;
    position_range found{0, row_length};
    for (index_t low = 0, high = count; low < high;) {
      const index_t middle = (low + high) / 2;
      const index_t offset = offsets[middle] - first;
      if (offset <= position) {
        low = middle + 1, found.begin = larger(offset, 0);
      } else {
        high = middle, found.end = smaller(offset, row_length);
      }
    }
    return found;
  }
};

// Apart from padding, a query sees one range of keys. Neither end of it falls as the query rises,
// so the first and the last query of a block bound what the whole block sees.
class attention_mask {
 public:
  attention_mask() = default;
  template <class T>
  explicit attention_mask(const attention_inputs<T>& in)
      : packed_(packing::of(in)),
        padding_(in.options.key_mask.data()),
        queries_(in.queries()),
        first_query_(smaller(in.options.first_query, largest_span)),
        behind_(in.options.window > 0 ? smaller(in.options.window - 1, everything) : everything),
        ahead_(in.options.causal ? 0 : behind_) {}

  // For a host that cannot read the offsets. It hides no more than this one.
  attention_mask without_packing() const {
    attention_mask wider = *this;
    wider.packed_.count = 0;
    return wider;
  }

  // It is empty if `begin >= end`.
  LOWPREC_HOST_DEVICE position_range keys_seen_by(index_t sequence, index_t query) const {
    const index_t position = first_query_ + query;
    const position_range own = packed_.sequence_around(sequence, position);
    return {smaller(larger(position - behind_, own.begin), own.end),
            smaller(position + ahead_ + 1, own.end)};
  }

  LOWPREC_HOST_DEVICE position_range queries_that_see(index_t sequence, index_t key) const {
    const position_range own = packed_.sequence_around(sequence, key);
    const auto as_query = [&](index_t position) {
      return smaller(larger(position - first_query_, 0), queries_);
    };
    // Unless sequences are packed, there may be queries past the last key.
    const index_t end = packed_.count > 0 ? own.end : everything;
    return {as_query(larger(key - ahead_, own.begin)), as_query(smaller(key + behind_ + 1, end))};
  }

  // A byte for each key of the sequence, which is 0 for padding, or null.
  LOWPREC_HOST_DEVICE const std::uint8_t* padding_of(index_t sequence) const {
    return padding_ == nullptr ? nullptr : padding_ + sequence * packed_.row_length;
  }

 private:
  static constexpr index_t everything = 2 * largest_span;

  packing packed_{};
  const std::uint8_t* padding_ = nullptr;
  index_t queries_ = 0;
  index_t first_query_ = 0;
  index_t behind_ = 0;  // how far a query sees, each way
  index_t ahead_ = 0;
};

// The rotations of the queries or of the keys. A packed sequence counts its positions from 0.
struct head_rotations {
  const float* table = nullptr;  // null if nothing turns
  index_t half = 0;
  index_t first_position = 0;
  packing packed = {};
  float direction = 1;

  template <class T>
  static head_rotations of_keys(const attention_inputs<T>& in) {
    return {in.options.rotary.data(), in.width() / 2, 0, packing::of(in)};
  }
  template <class T>
  static head_rotations of_queries(const attention_inputs<T>& in) {
    return {in.options.rotary.data(), in.width() / 2, in.options.first_query, packing::of(in)};
  }
  head_rotations reversed() const { return {table, half, first_position, packed, -direction}; }

  LOWPREC_HOST_DEVICE index_t columns(index_t width) const {
    return rotation{table, half, direction}.columns(width);
  }

  LOWPREC_HOST_DEVICE rotation at(index_t sequence, index_t row) const {
    if (table == nullptr) return {};
    const index_t position = first_position + row;
    const index_t within = position - packed.sequence_around(sequence, position).begin;
    return {table + within * 2 * half, half, direction};
  }
};

}  // namespace lowprec::detail
