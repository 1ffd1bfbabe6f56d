// What Adafactor keeps for a set of tensors. The members are those of elementwise_state.
#pragma once

#include <cstddef>
#include <string>
#include <utility>
#include <vector>

#include "lowprec/core/state.hpp"
#include "lowprec/train/adafactor_kernels.hpp"

namespace lowprec::detail {

inline factored_shape factored(const tensor_record& tensor) {
  const bool is_vector = tensor.shape.size() < 2;
  if (tensor.size == 0) return {0, 1, 1, is_vector};
  const index_t columns = is_vector ? tensor.size : tensor.shape.back();
  const index_t rows = is_vector ? 1 : tensor.shape[tensor.shape.size() - 2];
  return {tensor.size / (rows * columns), rows, columns, is_vector};
}

template <class Exec>
class adafactor_state {
 public:
  explicit adafactor_state(const Exec& exec)
      : table_(0, exec), tiles_(exec), matrices_(exec), tensors_(exec) {}

  static bool is_needed(const adafactor& /*rule*/) { return true; }

  class entry {
   public:
    entry(const tensor_record& tensor, const Exec& exec)
        : shape_(factored(tensor)), memory_(0, exec) {}

    bool is_allocated() const { return memory_.size() > 0; }
    void allocate() {
      index_t length = 0;
      lay_out([&](index_t count) { return length += count, nullptr; });
      memory_ = buffer<float, Exec>(length, memory_.executor());
    }
    void release() { memory_ = buffer<float, Exec>(0, memory_.executor()); }
    std::size_t bytes() const { return memory_.bytes(); }

    factored_slot slot() {
      float* next = memory_.data();
      return lay_out([&](index_t count) {
        return is_allocated() ? std::exchange(next, next + count) : nullptr;
      });
    }

    static bool is_in_file(const state_table& table, const std::string& name) {
      return table.is_in_file(name + "@column_moment");
    }

    void list_state(state_table& table, const tensor_record& tensor) {
      if (tensor.size == 0) return;
      const auto list = [&](const char* suffix, float* moments, std::size_t summed_from_end) {
        std::vector<index_t> shape = tensor.shape;
        if (!shape_.is_vector) shape[shape.size() - summed_from_end] = 1;
        table.add(state_entry::of(tensor.name + suffix, memory_.executor(), moments, shape)
                      .or_zeros()
                      .checked_by(is_magnitude));
      };
      if (!shape_.is_vector) list("@row_moment", slot().row_moments, 1);
      list("@column_moment", slot().column_moments, 2);
    }

   private:
    // `take(count)` gives each array its place.
    template <class Take>
    factored_slot lay_out(const Take& take) const {
      const index_t rows = shape_.is_vector ? 0 : shape_.matrices * shape_.rows;
      const index_t columns = shape_.matrices * shape_.columns;
      return {shape_,
              take(rows),
              take(columns),
              take(rows * shape_.strips()),
              take(shape_.bands() > 1 ? columns * shape_.bands() : 0),
              take(shape_.matrices),
              take(2 * shape_.tiles()),
              take(shape_.tiles()),
              take(1)};
    }

    factored_shape shape_;
    buffer<float, Exec> memory_;
  };

  template <class Tensor>
  void build_tables(std::vector<Tensor>& tensors, launch_order order) {
    table_ = table_of(table_.executor(), tensors, [](Tensor& each) { return each.state.slot(); });
    tiles_.build(order, [](const tensor_record& each) { return factored(each).tiles(); });
    matrices_.build(order, [](const tensor_record& each) { return factored(each).matrices; });
    tensors_.build(order, [](const tensor_record& each) { return smaller(each.size, 1); });
  }

  template <class Job>
  void gather(const Job& job, tensor_run run) {
    const auto run_stage = [&](factored_stage stage, const work_list<Exec>& list,
                               index_t thinning) {
      const work_span work = list.of(run);
      launch(table_.executor(), work.count, work.mean_size / thinning,
             factored_kernel<Job>{job, table_.data(), work.items, stage});
    };
    run_stage(factored_stage::sum_gradients, tiles_, 1);
    run_stage(factored_stage::average, matrices_, factored_shape::tile_rows);
    run_stage(factored_stage::sum_updates, tiles_, 1);
    run_stage(factored_stage::size_step, tensors_, chunk_size);
  }

  template <class Job>
  factored_pass<Job> pass(const Job& job, tensor_run run, work_span /*chunks*/) const {
    return {job, table_.data(), tiles_.of(run)};
  }

  std::size_t bytes() const {
    return table_.bytes() + tiles_.bytes() + matrices_.bytes() + tensors_.bytes();
  }

 private:
  buffer<factored_slot, Exec> table_;
  work_list<Exec> tiles_;
  work_list<Exec> matrices_;
  work_list<Exec> tensors_;
};

}  // namespace lowprec::detail
