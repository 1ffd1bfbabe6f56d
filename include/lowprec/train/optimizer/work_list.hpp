// The items of work for an optimizer's tensors, in the executor's memory, so that one launch covers
// any number of tensors.
#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "lowprec/core/buffer.hpp"
#include "lowprec/ops/launch.hpp"
#include "lowprec/train/optimizer/registry.hpp"

namespace lowprec::detail {

// Tensors in the order in which they are launched: by type, by group, and then as they were added.
using launch_order = std::span<const tensor_record* const>;

// Neighbours in that order, which one launch can treat alike.
struct tensor_run {
  std::size_t begin;
  std::size_t end;
};

struct work_item {
  index_t tensor;  // its number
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

  // `work_of(record)` is a `tensor_work`.
  template <class WorkOf>
  void build(launch_order order, const WorkOf& work_of) {
    std::vector<work_item> items;
    starts_.assign(1, {0, 0});
    for (const tensor_record* tensor : order) {
      const auto [count, elements] = work_of(*tensor);
      for (index_t i = 0; i < count; ++i) items.push_back({tensor->number, i});
      starts_.push_back({std::ssize(items), starts_.back().element + elements});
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
template <class Exec, class Sources, class RowOf>
auto table_of(const Exec& exec, const Sources& sources, const RowOf& row_of) {
  std::vector<decltype(row_of(sources[0]))> rows;
  rows.reserve(sources.size());
  for (const auto& each : sources) rows.push_back(row_of(each));
  return copied(exec, rows.data(), std::ssize(rows));
}

}  // namespace lowprec::detail
