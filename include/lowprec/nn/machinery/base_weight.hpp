// The weights under an adapter, which are not trained. They are quantised to a block format, or
// kept `as_stored`.
#pragma once

#include <concepts>
#include <functional>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "lowprec/nn/parameter.hpp"
#include "lowprec/ops/gemm.hpp"
#include "lowprec/ops/quantize/block_matrix.hpp"

namespace lowprec::detail {

// A checkpoint's view of a matrix that is stored in another form. The whole is in floats only
// while its pieces come or go, so a model never is.
template <class Exec>
struct staged_matrix {
  using floats = array_view<float, 2>;

  // `exchange` fills the floats for a save, or takes them after a load.
  static state_entry entry(const std::string& name, const void* data, index_t rows, index_t columns,
                           const Exec& exec, const std::function<void(const floats&)>& exchange) {
    const auto self = std::make_shared<staged_matrix>(staged_matrix{buffer<float, Exec>(0, exec)});
    const auto move = [=](index_t first, index_t count, const float* source, float* target) {
      const floats whole = self->memory.shaped({rows, columns});
      if (source == nullptr && self->moved == 0) exchange(whole);
      const auto copy = [&](auto* to, const auto* from) {
        transform_arrays(exec, count, identity{}, nearest_even{}, no_saturate{}, to, from);
      };
      source != nullptr ? copy(whole.data() + first, source) : copy(target, whole.data() + first);
      if ((self->moved += count) < whole.size()) return;
      if (source != nullptr) exchange(whole);
      *self = {buffer<float, Exec>(0, exec)};
    };
    return state_entry::converted<float>(name, exec, data, {rows, columns}, move);
  }

  buffer<float, Exec> memory;
  index_t moved = 0;
};

// A parameter as floats, for an export: its master, if it has one.
template <class P, class Exec>
buffer<float, Exec> exported_floats(const master_list& masters,
                                    const nn::parameter<P, 2, Exec>& weights) {
  buffer<float, Exec> floats(0, weights.executor());
  const array_view<float, 2> whole = floats.shaped(weights.shape());
  if (const master_source* master = masters.find(weights.values().data(), weights.size())) {
    std::vector<float> on_host(static_cast<std::size_t>(weights.size()));
    master->read(0, weights.size(), on_host.data());
    floats.copy_from(on_host.data(), weights.size());
  } else {
    convert(weights.executor(), weights.values(), whole);
  }
  return floats;
}

template <class Format, class P, class Exec>
class base_weight {
 public:
  LOWPREC_DETAIL_SETUP base_weight(std::string name, index_t rows, index_t columns,
                                   const Exec& exec)
      : name_(std::move(name)),
        blocks_(rows, whole_bytes(name_, columns), blocks::along_rows, exec) {}

  // As autocast would, it narrows what a bfloat16 product could not otherwise take.
  auto values() const {
    if constexpr (Format::has_tensor_scale) {
      return blocks_.view();
    } else {
      return readable<std::same_as<typename P::activation, bfloat16>>(blocks_.view());
    }
  }
  version_stamp stamp() const { return version_stamp(record_); }
  std::size_t bytes() const { return blocks_.bytes(); }

  template <class T>
  void set(const array_view<T, 2>& source) {
    quantize(blocks_.executor(), source, blocks_.view());
    ++record_->version;
  }
  template <class T>
  void get(const array_view<T, 2>& target) const {
    dequantize(blocks_.executor(), blocks_.view(), target);
  }

  // A checkpoint has the blocks. A file that has plain weights is quantised.
  LOWPREC_DETAIL_SETUP void list_state(state_list& state) {
    state_table& table = state.table();
    if (table.is_loading && !table.is_in_file(name_ + "@values")) {
      state_entry entry = staged_matrix<Exec>::entry(
          name_, this, blocks_.rows(), blocks_.columns(), blocks_.executor(),
          [this](const array_view<float, 2>& whole) {
            quantize_to_blocks(blocks_.executor(), static_cast<const float*>(whole.data()),
                               blocks_.view(), {}, nearest_even{});
          });
      entry.is_rounded = true;
      table.add(std::move(entry).or_from(name_ + "@master"));
    } else {
      blocks_.list_state(state, name_ + "@");
    }
    table.after_loading.emplace_back([record = record_] { ++record->version; });
  }

 private:
  static index_t whole_bytes(const std::string& name, index_t columns) {
    constexpr int bits = block_element<typename Format::element_type>::bits;
    if (columns * bits % 8 != 0)
      fail(name, "a row of ", columns, " inputs of ", bits, " bits does not fill whole bytes");
    return columns;
  }

  std::string name_;
  block_matrix<Format, Exec> blocks_;
  shared_record record_ = std::make_shared<memory_record>();
};

template <class P, class Exec>
class base_weight<as_stored, P, Exec> {
 public:
  LOWPREC_DETAIL_SETUP base_weight(std::string name, index_t rows, index_t columns,
                                   const Exec& exec)
      : weight_(std::move(name), {rows, columns}, exec) {}

  auto values() const { return weight_.values(); }
  version_stamp stamp() const { return weight_.stamp(); }
  std::size_t bytes() const {
    return sizeof(typename P::weight) * static_cast<std::size_t>(weight_.size());
  }

  template <class T>
  void set(const array_view<T, 2>& source) {
    convert(weight_.executor(), source, weight_.values());
    weight_.note_write();
  }
  template <class T>
  void get(const array_view<T, 2>& target) const {
    convert(weight_.executor(), values(), target);
  }

  LOWPREC_DETAIL_SETUP void list_state(state_list& state) { weight_.list_state(state); }

 private:
  nn::parameter<P, 2, Exec> weight_;
};

}  // namespace lowprec::detail
