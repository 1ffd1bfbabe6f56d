// The items of work for a set of tensors, in the executor's memory, so that one launch covers any
// number of tensors.
#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "lowprec/core/buffer.hpp"
#include "lowprec/ops/launch.hpp"
#include "lowprec/train/registry.hpp"

namespace lowprec::detail {

// A set's tensors, in the order in which they are launched.
using launch_order = std::span<const tensor_record* const>;

// Neighbours in that order, which one launch can treat alike.
struct tensor_run {
  std::size_t begin;
  std::size_t end;
};

struct work_item {
  index_t tensor;  // its place in the set
  index_t number;  // within the tensor

  // For an item that is a chunk of a tensor of `size` elements.
  LOWPREC_HOST_DEVICE index_t begin() const { return number * chunk_size; }
  LOWPREC_HOST_DEVICE index_t end(index_t size) const {
    return smaller(begin() + chunk_size, size);
  }
};

struct work_span {
  const work_item* items;
  index_t count;
  index_t mean_size;  // in elements
};

template <class Exec>
class work_list {
 public:
  explicit work_list(const Exec& exec) : items_(0, exec) {}

  // `count_items(record)` says how many items a tensor has.
  template <class Count>
  void build(launch_order order, const Count& count_items) {
    std::vector<work_item> items;
    starts_.assign(1, {0, 0});
    for (const tensor_record* tensor : order) {
      const index_t count = count_items(*tensor);
      for (index_t i = 0; i < count; ++i) items.push_back({static_cast<index_t>(tensor->place), i});
      starts_.push_back({std::ssize(items), starts_.back().element + tensor->size});
    }
    items_ = copied(items_.executor(), items.data(), std::ssize(items));
  }

  work_span of(tensor_run run) const {
    const start& first = starts_[run.begin];
    const start& last = starts_[run.end];
    const index_t count = last.item - first.item;
    return {items_.data() + first.item, count, (last.element - first.element) / larger(count, 1)};
  }

  index_t size() const { return items_.size(); }
  std::size_t bytes() const { return items_.bytes(); }

 private:
  struct start {
    index_t item;
    index_t element;
  };

  std::vector<start> starts_;
  buffer<work_item, Exec> items_;
};

// A table in the executor's memory, with the row `row_of(each)` for each of `sources`.
template <class Exec, class Source, class RowOf>
auto table_of(const Exec& exec, std::vector<Source>& sources, const RowOf& row_of) {
  std::vector<decltype(row_of(sources[0]))> rows;
  rows.reserve(sources.size());
  for (Source& each : sources) rows.push_back(row_of(each));
  return copied(exec, rows.data(), std::ssize(rows));
}

}  // namespace lowprec::detail
