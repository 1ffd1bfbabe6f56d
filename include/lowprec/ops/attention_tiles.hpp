// FlashAttention-2's loops, over batched products and the kernels of attention_kernels.hpp.
#pragma once

#include <cmath>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <utility>

#include "lowprec/core/buffer.hpp"
#include "lowprec/ops/attention_kernels.hpp"
#include "lowprec/ops/fill.hpp"
#include "lowprec/ops/gemm.hpp"

namespace lowprec {

/// Queries, keys and values, or their gradients. Each is {sequences, positions, heads, width}.
template <class T>
struct qkv {
  array_view<T, 4> q;
  array_view<T, 4> k;
  array_view<T, 4> v;
};

struct attention_options {
  bool causal = false;              ///< Query `i` sees the keys up to `first_query + i`.
  extent first_query = 0;           ///< Behind a cache, the number of keys in it.
  std::optional<float> scale = {};  ///< Of the scores. By default `1 / sqrt(width)`.
  array_view<const std::uint8_t, 2> key_mask = {};  ///< {sequences, keys}, with 0 for padding.
  float dropout = 0;                                ///< Of the probabilities.
  stochastic noise = {};                            ///< Fixes dropout's mask.
};

namespace detail {

// Its arguments are checked, and there is at least one key.
template <class T, class Exec>
class attention_tiles {
 public:
  attention_tiles(const Exec& exec, const qkv<const T>& x, const attention_options& options);

  void forward(const array_view<T, 4>& y, const array_view<float, 4>& statistics,
               buffer<std::byte, Exec>& workspace);
  void backward(const array_view<const T, 4>& y, const array_view<const float, 4>& statistics,
                const array_view<const T, 4>& dy, const qkv<T>& dx, bool adds,
                buffer<std::byte, Exec>& workspace);

 private:
  // Calls `place(pointer, elements for each group)` for all scratch, once to size it and once to
  // share it out.
  template <class Places>
  void carve(buffer<std::byte, Exec>& workspace, const Places& places) {
    std::byte* memory = nullptr;
    index_t used = 0;
    const auto place = [&]<class U>(U*& array, index_t count) {
      array = memory == nullptr ? nullptr : static_cast<U*>(static_cast<void*>(memory + used));
      used += round_up(groups_per_pass_ * count * index_t{sizeof(U)}, 256);
    };
    const auto all = [&] {
      place(keys_, all_keys() * width());
      place(values_, all_keys() * value_width());
      place(queries_, max_rows() * width());
      place(scores_, max_rows() * tile_keys_);
      place(weights_, max_rows() * tile_keys_);
      places(place);
    };
    all();
    memory = workspace.shaped({std::exchange(used, 0)}).data();
    all();
  }

  // f(block), with its keys and values in scratch.
  template <class F>
  void for_each_key_block(const F& f) const {
    const index_t groups = x_.k.extent(0) * key_heads();
    for (index_t first = 0; first < groups; first += groups_per_pass_) {
      const head_block block{key_heads(), 1, first, smaller(groups - first, groups_per_pass_), 0,
                             all_keys()};
      gather(block, x_.k, keys_, mask());
      gather(block, x_.v, values_, mask());
      f(block);
    }
  }

  // f(block), with its queries in scratch.
  template <class F>
  void for_each_query_block(head_block block, const F& f) const {
    block.heads = group_heads();
    for (; block.first_position < all_queries(); block.first_position += tile_positions_) {
      block.positions = smaller(all_queries() - block.first_position, tile_positions_);
      gather(block, x_.q, queries_);
      f(block);
    }
  }

  // f(tile), with its scores in scratch. It leaves out the keys that no query of the block sees.
  template <class F>
  void for_each_tile(const head_block& block, const F& f) const {
    const index_t lookahead =
        options_.causal ? smaller(options_.first_query, all_keys()) : all_keys();
    const index_t end = smaller(block.first_position + block.positions + lookahead, all_keys());
    for (index_t first = 0; first < end; first += tile_keys_) {
      const score_tile tile{block,         first,         smaller(end - first, tile_keys_),
                            scores_,       all_queries(), all_keys(),
                            lookahead,     mask(),        options_.dropout,
                            options_.noise};
      multiply(rows(block, queries_, width()), transposed(keys_of(tile, keys_, width())),
               rows(block, scores_, tile.keys), {.alpha = scale_});
      f(tile);
    }
  }

  template <class U>
  static array_view<U, 3> rows(const head_block& block, U* data, index_t columns) {
    return {data, {block.groups, block.rows(), columns}};
  }
  template <class U>
  array_view<U, 3> keys_of(const score_tile& tile, U* data, index_t columns) const {
    return {data + tile.first_key * columns,
            {tile.block.groups, tile.keys, columns},
            {all_keys() * columns, columns, 1}};
  }

  void multiply(const array_view<const T, 3>& a, const array_view<const T, 3>& b,
                const array_view<float, 3>& c, const axpby& epilogue) const {
    gemm(exec_, a, b, c, epilogue);
  }
  void gather(const head_block& block, const array_view<const T, 4>& source, T* target,
              const std::uint8_t* mask = nullptr) const {
    run(block, source.extent(3), gather_heads_kernel<T>{block, source, mask, target});
  }
  void scatter(const head_block& block, const float* sums, const array_view<T, 4>& target,
               bool adds, const array_view<const float, 4>& statistics = {}) const {
    run(block, target.extent(3), scatter_heads_kernel<T>{block, sums, statistics, target, adds});
  }
  template <class Kernel>
  void run(const head_block& block, index_t columns, const Kernel& kernel) const {
    lowprec::launch(exec_, block.items(), block.heads * columns, kernel);
  }
  static axpby onto_earlier(const score_tile& tile) {
    return {.beta = tile.first_key > 0 ? 1.0F : 0.0F};
  }

  index_t all_queries() const { return x_.q.extent(1); }
  index_t all_keys() const { return x_.k.extent(1); }
  index_t key_heads() const { return x_.k.extent(2); }
  index_t group_heads() const { return x_.q.extent(2) / key_heads(); }
  index_t width() const { return x_.q.extent(3); }
  index_t value_width() const { return x_.v.extent(3); }
  index_t max_rows() const { return tile_positions_ * group_heads(); }
  const std::uint8_t* mask() const { return options_.key_mask.data(); }

  const Exec& exec_;
  const qkv<const T>& x_;
  const attention_options& options_;
  float scale_;
  index_t tile_positions_;
  index_t tile_keys_;
  index_t groups_per_pass_;

  T* keys_ = nullptr;
  T* values_ = nullptr;
  T* queries_ = nullptr;
  float* scores_ = nullptr;
  T* weights_ = nullptr;
};

// A tile's shape orders the sums, so it ignores the threads. On a CPU it stays in L2, and has
// enough rows to repay packing its keys. Under a causal mask, its corner is wasted.
template <class T, class Exec>
attention_tiles<T, Exec>::attention_tiles(const Exec& exec, const qkv<const T>& x,
                                          const attention_options& options)
    : exec_(exec),
      x_(x),
      options_(options),
      scale_(options.scale.value_or(1 / std::sqrt(static_cast<float>(width())))) {
  constexpr bool is_cpu = backend<Exec>::is_host_memory;
  const index_t wanted = larger((is_cpu ? 192 : 2048) / group_heads() / 16, 1) * 16;
  const index_t frugal = is_cpu && options.causal ? larger(all_keys() / 64, 4) * 16 : wanted;
  tile_positions_ = larger(smaller(smaller(wanted, frugal), all_queries()), 1);
  tile_keys_ = smaller(is_cpu ? 256 : 2048, all_keys());

  const index_t scores = max_rows() * tile_keys_;
  if constexpr (is_cpu) {
    groups_per_pass_ = larger((index_t{1} << 16) / scores, 1) * larger(exec.concurrency(), 1);
  } else {
    groups_per_pass_ = larger((index_t{1} << 25) / scores, 1);
  }
  groups_per_pass_ = smaller(groups_per_pass_, x.k.extent(0) * key_heads());
}

template <class T, class Exec>
void attention_tiles<T, Exec>::forward(const array_view<T, 4>& y,
                                       const array_view<float, 4>& statistics,
                                       buffer<std::byte, Exec>& workspace) {
  float* outputs = nullptr;
  carve(workspace, [&](const auto& place) { place(outputs, max_rows() * value_width()); });
  for_each_key_block([&](const head_block& groups) {
    for_each_query_block(groups, [&](const head_block& block) {
      for_each_tile(block, [&](const score_tile& tile) {
        run(block, tile.keys,
            attention_weights_kernel<T>{tile, statistics, weights_, outputs, value_width()});
        multiply(rows(block, weights_, tile.keys), keys_of(tile, values_, value_width()),
                 rows(block, outputs, value_width()), onto_earlier(tile));
      });
      scatter(block, outputs, y, false, statistics);
    });
  });
}

template <class T, class Exec>
void attention_tiles<T, Exec>::backward(const array_view<const T, 4>& y,
                                        const array_view<const float, 4>& statistics,
                                        const array_view<const T, 4>& dy, const qkv<T>& dx,
                                        bool adds, buffer<std::byte, Exec>& workspace) {
  T* d_outputs = nullptr;
  T* d_scores = nullptr;
  float* d_weights = nullptr;
  float* deltas = nullptr;
  float* dq = nullptr;
  float* dk = nullptr;
  float* dv = nullptr;
  carve(workspace, [&](const auto& place) {
    place(d_outputs, max_rows() * value_width());
    place(d_scores, max_rows() * tile_keys_);
    place(d_weights, max_rows() * tile_keys_);
    place(deltas, max_rows());
    place(dq, max_rows() * width());
    place(dk, all_keys() * width());
    place(dv, all_keys() * value_width());
  });

  for_each_key_block([&](const head_block& groups) {
    lowprec::fill(exec_, rows(groups, dk, width()), 0);
    lowprec::fill(exec_, rows(groups, dv, value_width()), 0);
    for_each_query_block(groups, [&](const head_block& block) {
      gather(block, dy, d_outputs);
      run(block, value_width(), attention_delta_kernel<T>{block, y, dy, deltas});
      const auto d_output_rows = rows(block, d_outputs, value_width());
      for_each_tile(block, [&](const score_tile& tile) {
        multiply(d_output_rows, transposed(keys_of(tile, values_, value_width())),
                 rows(block, d_weights, tile.keys), {});
        run(block, tile.keys,
            attention_gradient_kernel<T>{tile, statistics, deltas, d_weights, scale_, weights_,
                                         d_scores});
        const auto d_score_rows = rows(block, d_scores, tile.keys);
        multiply(transposed(rows(block, weights_, tile.keys)), d_output_rows,
                 keys_of(tile, dv, value_width()), {.beta = 1});
        multiply(transposed(d_score_rows), rows(block, queries_, width()),
                 keys_of(tile, dk, width()), {.beta = 1});
        multiply(d_score_rows, keys_of(tile, keys_, width()), rows(block, dq, width()),
                 onto_earlier(tile));
      });
      scatter(block, dq, dx.q, adds);
    });
    scatter(groups, dk, dx.k, adds);
    scatter(groups, dv, dx.v, adds);
  });
}

}  // namespace detail

}  // namespace lowprec
