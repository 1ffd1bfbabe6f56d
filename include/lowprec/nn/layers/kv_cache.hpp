// The keys and values of earlier positions, for generation.
#pragma once

#include <string_view>

#include "lowprec/ops/attention.hpp"
#include "lowprec/ops/elementwise.hpp"
#include "lowprec/train/precision.hpp"

namespace lowprec::nn {

/// For one attention layer. It takes its memory when it is first used.
template <class P, class Exec = parallel>
class kv_cache {
  using activation = typename P::activation;

 public:
  /// `capacity` is the most positions of a sequence.
  explicit kv_cache(extent capacity, const Exec& exec = {})
      : capacity_(capacity), keys_(0, exec), values_(0, exec) {
    detail::check_at_least("kv_cache", "the capacity", capacity, 0);
  }

  /// How many positions it holds.
  index_t length() const { return length_; }
  void clear() { length_ = 0; }

  /// Takes the keys and values of `x`, and returns its queries with all that it holds.
  qkv<const activation> append(const qkv<const activation>& x) {
    const index_t added = x.k.extent(1);
    if (added > capacity_ - length_)
      detail::fail("kv_cache", length_, " and ", added, " positions pass its capacity of ",
                   capacity_);
    if (length_ == 0) {
      all_keys_ = keys_.shaped({x.k.extent(0), capacity_, x.k.extent(2), x.k.extent(3)});
      all_values_ = values_.shaped({x.v.extent(0), capacity_, x.v.extent(2), x.v.extent(3)});
    }
    convert(keys_.executor(), x.k, positions(all_keys_, length_, added));
    convert(keys_.executor(), x.v, positions(all_values_, length_, added));
    length_ += added;
    return {x.q, positions(all_keys_, 0, length_), positions(all_values_, 0, length_)};
  }

 private:
  using array = array_view<activation, 4>;

  static array positions(const array& all, index_t first, index_t count) {
    return {all.data() + first * all.stride(1),
            {all.extent(0), count, all.extent(2), all.extent(3)},
            all.strides()};
  }

  index_t capacity_;
  index_t length_ = 0;
  buffer<activation, Exec> keys_;
  buffer<activation, Exec> values_;
  array all_keys_;
  array all_values_;
};

}  // namespace lowprec::nn
