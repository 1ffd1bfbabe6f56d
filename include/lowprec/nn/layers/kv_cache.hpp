// The keys and values of earlier positions, for generation.
#pragma once

#include "lowprec/ops/attention.hpp"
#include "lowprec/ops/elementwise.hpp"
#include "lowprec/ops/machinery/rows.hpp"
#include "lowprec/train/precision.hpp"

namespace lowprec::nn {

/// For one attention layer. It takes its memory when it is first used.
template <class P, class Exec = parallel>
class kv_cache {
  using activation = typename P::activation;

 public:
  /// `capacity` is the largest number of positions that a sequence may reach.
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
      detail::fail("kv_cache", "it holds ", length_, " positions, so ", added,
                   " more would exceed its capacity of ", capacity_);
    if (length_ == 0) {
      all_keys_ = keys_.shaped({x.k.extent(0), capacity_, x.k.extent(2), x.k.extent(3)});
      all_values_ = values_.shaped({x.v.extent(0), capacity_, x.v.extent(2), x.v.extent(3)});
    }
    convert(keys_.executor(), x.k, detail::sliced(all_keys_, 1, length_, added));
    convert(keys_.executor(), x.v, detail::sliced(all_values_, 1, length_, added));
    length_ += added;
    return {x.q, detail::sliced(all_keys_, 1, 0, length_),
            detail::sliced(all_values_, 1, 0, length_)};
  }

 private:
  index_t capacity_;
  index_t length_ = 0;
  buffer<activation, Exec> keys_;
  buffer<activation, Exec> values_;
  array_view<activation, 4> all_keys_;
  array_view<activation, 4> all_values_;
};

}  // namespace lowprec::nn
