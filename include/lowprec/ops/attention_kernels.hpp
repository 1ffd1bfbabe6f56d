// The kernels between the products of attention_tiles.hpp. An item is one position of one group.
#pragma once

#include <cfloat>
#include <cstdint>

#include "lowprec/number/lane_math.hpp"
#include "lowprec/ops/dropout_mask.hpp"
#include "lowprec/ops/launch.hpp"

namespace lowprec::detail {

// A group is the query heads of one sequence that share a key head. A block is some positions of
// some groups. In scratch, each of its groups is a matrix with a row for each head of each
// position.
struct head_block {
  index_t key_heads;
  index_t heads;  // of a group: 1 for keys and values
  index_t first_group;
  index_t groups;
  index_t first_position;
  index_t positions;

  struct site {
    index_t sequence;
    index_t position;
    index_t first_head;

    template <class T>
    LOWPREC_HOST_DEVICE T* in(const array_view<T, 4>& array, index_t head) const {
      return &array(sequence, position, first_head + head, 0);
    }
  };

  LOWPREC_HOST_DEVICE site operator[](index_t item) const {
    const index_t group = first_group + item / positions;
    return {group / key_heads, first_position + item % positions, group % key_heads * heads};
  }
  index_t items() const { return groups * positions; }
  index_t rows() const { return positions * heads; }
};

// Hidden keys and values become zeros, so padding may hold anything.
template <class T>
struct gather_heads_kernel {
  head_block block;
  array_view<const T, 4> source;
  const std::uint8_t* mask;  // or null
  T* rows;

  template <class Team>
  LOWPREC_LANEWISE void operator()(const Team& team, index_t item) const {
    const head_block::site site = block[item];
    const index_t width = source.extent(3);
    const bool is_hidden =
        mask != nullptr && mask[site.sequence * source.extent(1) + site.position] == 0;
    team.each_in_rows(block.heads, width, [&](index_t head) LOWPREC_INLINE {
      return [is_hidden, from = site.in(source, head),
              to = rows + (item * block.heads + head) * width](const typename Team::cursor& at)
                 LOWPREC_INLINE {
                   at.store(to, is_hidden ? typename Team::lanes(0.0F) : at.load(from), exact{});
                 };
    });
  }
};

// A query that sees no key has a sum of zero, and gets zeros, as in PyTorch.
LOWPREC_HOST_DEVICE inline float inverse_or_zero(float sum) {
  return lane::to_bits(sum) == 0 ? 0 : 1 / sum;
}

template <class T>
struct scatter_heads_kernel {
  head_block block;
  const float* rows;
  array_view<const float, 4> statistics;  // to divide by their sums, or empty
  array_view<T, 4> target;
  bool adds;

  template <class Team>
  LOWPREC_LANEWISE void operator()(const Team& team, index_t item) const {
    const head_block::site site = block[item];
    const index_t width = target.extent(3);
    team.each_in_rows(block.heads, width, [&](index_t head) LOWPREC_INLINE {
      const float factor =
          statistics.data() == nullptr ? 1 : inverse_or_zero(site.in(statistics, head)[1]);
      return [factor, this, from = rows + (item * block.heads + head) * width,
              to = site.in(target, head)](const typename Team::cursor& at) LOWPREC_INLINE {
        at.store(to, adds ? at.load(from) + at.load(to) : at.load(from) * factor);
      };
    });
  }
};

// A block of queries against some keys.
struct score_tile {
  head_block block;
  index_t first_key;
  index_t keys;
  const float* scores;

  index_t all_queries;
  index_t all_keys;
  index_t lookahead;         // a query sees the keys up to so far past its own number
  const std::uint8_t* mask;  // or null
  float dropout;
  stochastic counters;

  // The keys that one position sees. No large constant stands for the others, so none can overflow.
  struct visibility {
    index_t count;
    const std::uint8_t* mask;

    template <class Cursor>
    LOWPREC_LANEWISE auto operator()(const Cursor& at) const {
      const auto is_early =
          Cursor::bits::iota() < static_cast<std::uint32_t>(smaller(count - at.index, at.count));
      return mask == nullptr ? is_early : is_early && at.load_words(mask) != 0U;
    }
  };

  LOWPREC_HOST_DEVICE visibility seen_from(const head_block::site& site) const {
    return {smaller(larger(site.position + lookahead + 1 - first_key, 0), keys),
            mask == nullptr ? nullptr : mask + site.sequence * all_keys + first_key};
  }

  // The number of a row's first score, among sequences, heads, queries and keys.
  LOWPREC_HOST_DEVICE index_t noise_offset(const head_block::site& site, index_t head) const {
    const index_t matrix = site.sequence * block.key_heads * block.heads + site.first_head + head;
    return (matrix * all_queries + site.position) * all_keys + first_key;
  }
};

// The online softmax: a row's weights are relative to its largest score so far, and what earlier
// tiles have summed is rescaled when that grows.
template <class T>
struct attention_weights_kernel {
  static constexpr bool may_flush_subnormals = true;

  score_tile tile;
  array_view<float, 4> statistics;
  T* weights;
  float* outputs;
  index_t width;

  template <class Team>
  LOWPREC_LANEWISE void operator()(const Team& team, index_t item) const {
    using cursor = typename Team::cursor;
    using lanes = typename Team::lanes;
    const head_block::site site = tile.block[item];
    const score_tile::visibility sees = tile.seen_from(site);
    const dropout_mask dropout(tile.dropout, tile.counters);
    const bool is_first = tile.first_key == 0;
    for (index_t head = 0; head < tile.block.heads; ++head) {
      const index_t row = item * tile.block.heads + head;
      const float* const scores = tile.scores + row * tile.keys;
      float* const own = site.in(statistics, head);
      const float old_largest = is_first ? -FLT_MAX : own[0];
      const float old_sum = is_first ? 0 : own[1];

      lanes tops = old_largest;
      team.each(0, sees.count, [&](const cursor& at) LOWPREC_INLINE {
        tops = lane::select(sees(at), lane::max(at.load(scores), tops), tops);
      });
      const float largest = team_max(team, tops);

      lanes sums = 0.0F;
      const index_t offset = tile.noise_offset(site, head);
      team.each(0, tile.keys, [&](const cursor& at) LOWPREC_INLINE {
        if (at.index >= sees.count) return at.store(weights + row * tile.keys, 0.0F, exact{});
        const lanes p = lane::select(sees(at), exp_of_nonpositive(at.load(scores) - largest), 0.0F);
        sums = sums + p;
        at.store(weights + row * tile.keys, tile.dropout > 0 ? p * dropout.factors(at, offset) : p);
      });
      float sum = team_sum(team, sums);

      if (!is_first) {
        const float shrink = exp_of_nonpositive(old_largest - largest);
        sum += old_sum * shrink;
        team.each(row * width, (row + 1) * width, [&](const cursor& at) LOWPREC_INLINE {
          at.store(outputs, at.load(outputs) * shrink);
        });
      }
      if (team.leads()) own[0] = largest, own[1] = sum;
    }
  }
};

// dy . y is the mean of a row's dy . v under its probabilities, without a pass over the keys.
template <class T>
struct attention_delta_kernel {
  head_block block;
  array_view<const T, 4> y;
  array_view<const T, 4> dy;
  float* deltas;

  template <class Team>
  LOWPREC_LANEWISE void operator()(const Team& team, index_t item) const {
    const head_block::site site = block[item];
    for (index_t head = 0; head < block.heads; ++head) {
      const T* const a = site.in(y, head);
      const T* const b = site.in(dy, head);
      typename Team::lanes products = 0.0F;
      team.each(0, y.extent(3), [&](const typename Team::cursor& at) LOWPREC_INLINE {
        products = lane::mul_add(at.load(a), at.load(b), products);
      });
      const float delta = team_sum(team, products);
      if (team.leads()) deltas[item * block.heads + head] = delta;
    }
  }
};

// The probabilities again, and the gradient of the scores.
template <class T>
struct attention_gradient_kernel {
  static constexpr bool may_flush_subnormals = true;

  score_tile tile;
  array_view<const float, 4> statistics;
  const float* deltas;
  const float* d_weights;
  float scale;
  T* weights;
  T* d_scores;

  template <class Team>
  LOWPREC_LANEWISE void operator()(const Team& team, index_t item) const {
    using lanes = typename Team::lanes;
    const head_block::site site = tile.block[item];
    const score_tile::visibility sees = tile.seen_from(site);
    const dropout_mask dropout(tile.dropout, tile.counters);
    for (index_t head = 0; head < tile.block.heads; ++head) {
      const index_t row = item * tile.block.heads + head;
      const index_t first = row * tile.keys;
      const float largest = site.in(statistics, head)[0];
      const float factor = inverse_or_zero(site.in(statistics, head)[1]);
      const float delta = deltas[row];
      const index_t offset = tile.noise_offset(site, head);
      team.each(0, tile.keys, [&](const typename Team::cursor& at) LOWPREC_INLINE {
        if (at.index >= sees.count) {
          at.store(weights + first, 0.0F, exact{});
          return at.store(d_scores + first, 0.0F, exact{});
        }
        const lanes p = lane::select(
            sees(at), exp_of_nonpositive(at.load(tile.scores + first) - largest) * factor, 0.0F);
        const lanes kept = tile.dropout > 0 ? dropout.factors(at, offset) : lanes(1.0F);
        at.store(weights + first, p * kept);
        at.store(d_scores + first,
                 p * lane::mul_add(at.load(d_weights + first), kept, -delta) * scale);
      });
    }
  }
};

}  // namespace lowprec::detail
