// The turn of a rotary position embedding, for every kernel that applies one.
#pragma once

#include "lowprec/ops/gradient.hpp"

namespace lowprec::detail {

// Turns one head at one position. Each element pairs with the one half a head further on, as in
// transformers. A gradient turns the other way, with a `direction` of -1.
struct rotation {
  const float* angles;  // the cosines and then the sines, or null for a head that is not turned
  index_t half;
  float direction;

  // How far the cursors of `apply` must reach in a head of this width.
  LOWPREC_HOST_DEVICE index_t columns(index_t width) const {
    return angles == nullptr ? width : half;
  }

  // `load(offset)` and `store(offset, lanes)` move the elements that lie `offset` past the cursor.
  template <class Cursor, class Load, class Store>
  LOWPREC_LANEWISE void apply(const Cursor& at, const Load& load, const Store& store) const {
    const auto a = load(0);
    if (angles == nullptr) return store(0, a);
    const auto b = load(half);
    const auto cos = at.load(angles);
    const auto sin = at.load(angles + half) * direction;
    store(0, lane::mul_add(a, cos, -(b * sin)));
    store(half, lane::mul_add(b, cos, a * sin));
  }

  template <class Cursor, class From, class To>
  LOWPREC_LANEWISE void copy(const Cursor& at, const From* from, To* to, bool adds = false) const {
    apply(
        at, [&](index_t offset) LOWPREC_INLINE { return at.load(from + offset); },
        [&](index_t offset, const typename Cursor::lanes& values) LOWPREC_INLINE {
          gradient_target<To>{to + offset, adds}.put(at, values);
        });
  }
};

}  // namespace lowprec::detail
