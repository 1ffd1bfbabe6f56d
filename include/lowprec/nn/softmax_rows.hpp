// The softmax of rows and its gradient, for the layer, the loss and attention.
#pragma once

#include <cfloat>

#include "lowprec/nn/layer.hpp"
#include "lowprec/number/lane_math.hpp"
#include "lowprec/ops/launch.hpp"

namespace lowprec::detail {

template <class Team, class T>
LOWPREC_LANEWISE float largest_in(const Team& team, const T* x, index_t size) {
  typename Team::lanes largest = -FLT_MAX;
  team.each(0, size, [&](const typename Team::cursor& at) LOWPREC_INLINE {
    largest = lane::select(at.active(), lane::max(at.load(x), largest), largest);
  });
  return team_max(team, largest);
}

// Of e^(x - largest).
template <class Team, class T>
LOWPREC_LANEWISE float sum_of_exponentials(const Team& team, const T* x, index_t size,
                                           float largest) {
  typename Team::lanes sums = 0.0F;
  team.each(0, size, [&](const typename Team::cursor& at) LOWPREC_INLINE {
    sums = sums + lane::select(at.active(), exp_of_nonpositive(at.load(x) - largest), 0.0F);
  });
  return team_sum(team, sums);
}

// An item is a row. Under a causal mask, square matrices are seen only up to their diagonal. The
// rest is not read, so the mask needs no large constant that could overflow.
template <class In, class Out>
struct softmax_kernel {
  const In* x;
  Out* y;
  index_t columns;
  bool is_causal;

  template <class Team>
  LOWPREC_LANEWISE void operator()(const Team& team, index_t row) const {
    using cursor = typename Team::cursor;
    const In* const source = x + row * columns;
    const index_t seen = is_causal ? row % columns + 1 : columns;
    const float largest = largest_in(team, source, seen);
    const float factor = 1 / sum_of_exponentials(team, source, seen, largest);
    team.each(0, columns, [&](const cursor& at) LOWPREC_INLINE {
      if (at.index >= seen) return at.store(y + row * columns, 0.0F, exact{});
      const cursor visible{at.index, static_cast<int>(smaller(seen - at.index, at.count))};
      const auto p = exp_of_nonpositive(visible.load(source) - largest) * factor;
      at.store(y + row * columns, lane::select(visible.active(), p, 0.0F));
    });
  }
};

template <class Dy, class T>
struct softmax_backward_kernel {
  const T* y;
  const Dy* dy;
  nn::gradient_target<T> dx;
  index_t columns;
  float factor;

  template <class Team>
  LOWPREC_LANEWISE void operator()(const Team& team, index_t row) const {
    const index_t first = row * columns;
    typename Team::lanes products = 0.0F;
    team.each(first, first + columns, [&](const typename Team::cursor& at) LOWPREC_INLINE {
      products = lane::mul_add(at.load(y), at.load(dy), products);
    });
    const float mean = team_sum(team, products);
    team.each(first, first + columns, [&](const typename Team::cursor& at) LOWPREC_INLINE {
      dx.put(at, at.load(y) * (at.load(dy) - mean) * factor);
    });
  }
};

}  // namespace lowprec::detail
