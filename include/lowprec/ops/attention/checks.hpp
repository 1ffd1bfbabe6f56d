// The checks of attention's arguments.
#pragma once

#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <string_view>
#include <tuple>

#include "lowprec/core/buffer.hpp"
#include "lowprec/ops/attention/arguments.hpp"
#include "lowprec/ops/launch.hpp"
#include "lowprec/ops/machinery/checks.hpp"

namespace lowprec::detail {

template <class Exec, class T>
void check_heads(std::string_view operation, const Exec& exec, std::string_view name,
                 const array_view<T, 4>& array, const index_t (&shape)[4]) {
  check_shape(operation, name, array, shape);
  if (array.extent(3) > 1 && array.stride(3) != 1)
    fail(operation, "the last axis of ", name, " must be contiguous, but has stride ",
         array.stride(3));
  check_reach(operation, exec, name, array);
}

LOWPREC_HOST_DEVICE inline bool is_misplaced(const array_view<const std::int32_t, 1>& offsets,
                                             index_t i, index_t keys) {
  return offsets(i) < (i == 0 ? 0 : offsets(i - 1)) || offsets(i) > keys;
}

// Checks first_query, the window, the offsets and the rotary angles.
template <class Exec, class T>
void check_positions(std::string_view operation, const Exec& exec, const attention_inputs<T>& in) {
  const auto& [offsets, rotary] = std::tie(in.options.offsets, in.options.rotary);
  check_at_least(operation, "first_query", in.options.first_query, 0);
  check_at_least(operation, "the window", in.options.window, 0);
  if (offsets.size() == 0 && rotary.data() == nullptr) return;
  if (in.options.first_query > in.keys() - in.queries()) {
    fail(operation,
         "with offsets or rotary angles, each query must have the position of a key, but ",
         in.queries(), " queries from position ", in.options.first_query, " go past the ",
         in.keys(), " keys");
  }
  check_contiguous(operation, "the offsets", offsets);
  check_reach(operation, exec, "the offsets", offsets);
  const index_t all_keys = in.sequences() * in.keys();
  for (index_t i = 0; backend<Exec>::is_host_memory && i < offsets.size(); ++i) {
    if (is_misplaced(offsets, i, all_keys))
      fail(operation, "the offsets must ascend from 0 to at most ", all_keys,
           ", the number of keys, but offset ", i, " is ", offsets(i));
  }
  if (rotary.data() == nullptr) return;
  if (rotary.extent(0) < in.keys() || rotary.extent(1) != in.width() || in.width() % 2 != 0) {
    fail(operation, "the rotary angles ", shape_text(rotary), " must have a row for each of ",
         in.keys(), " positions, and the heads' width of ", in.width(), ", which must be even");
  }
  check_contiguous(operation, "the rotary angles", rotary);
  check_reach(operation, exec, "the rotary angles", rotary);
}

template <class Exec, class T>
void check_attention(std::string_view operation, const Exec& exec, const qkv<const T>& x,
                     const attention_options& options) {
  const auto [sequences, queries, heads, width] = x.q.shape();
  const index_t keys = x.k.extent(1);
  const index_t key_heads = x.k.extent(2);
  check_heads(operation, exec, "q", x.q, x.q.shape());
  check_heads(operation, exec, "k", x.k, {sequences, keys, key_heads, width});
  check_heads(operation, exec, "v", x.v, {sequences, keys, key_heads, x.v.extent(3)});
  check_at_least(operation, "the number of keys", keys, 1);
  check_at_least(operation, "a head's width", smaller(width, x.v.extent(3)), 1);
  if (key_heads < 1 || heads < 1 || heads % key_heads != 0)
    fail(operation, heads, " query heads cannot be divided equally among ", key_heads,
         " key heads");
  check_positions(operation, exec, attention_inputs<T>{x, options});
  check_range(operation, "the scale", options.scale.value_or(1), true, "a number");
  check_fraction(operation, "dropout", options.dropout);
  check_reach(operation, exec, "the noise's step", options.noise.step.source());
  if (options.dropout > 0 && wants_fresh_noise(options.noise)) {
    fail(operation,
         "dropout's noise needs a step or an index, so that the backward finds the "
         "forward's mask; pass .noise = {.seed = seed, .step = step} to both");
  }
  if (options.key_mask.data() == nullptr) return;
  check_shape(operation, "the key mask", options.key_mask, {sequences, keys});
  check_contiguous(operation, "the key mask", options.key_mask);
  check_reach(operation, exec, "the key mask", options.key_mask);
}

template <class Exec, class T>
void check_attention_results(std::string_view operation, const Exec& exec, const qkv<const T>& x,
                             const array_view<const T, 4>& y,
                             const array_view<const float, 4>& statistics) {
  const auto [sequences, queries, heads, width] = x.q.shape();
  check_heads(operation, exec, "y", y, {sequences, queries, heads, x.v.extent(3)});
  check_heads(operation, exec, "the statistics", statistics, {sequences, queries, heads, 2});
}

struct named_array {
  std::string_view name;
  placement where;
};

// Each output must lie apart from `x`, the arrays among the options, `inputs` and the other
// outputs.
template <class T>
void check_written(std::string_view operation, const qkv<T>& x, const attention_options& options,
                   std::initializer_list<named_array> inputs,
                   std::initializer_list<named_array> outputs) {
  const std::initializer_list<named_array> common{{"q", x.q},
                                                  {"k", x.k},
                                                  {"v", x.v},
                                                  {"the key mask", options.key_mask},
                                                  {"the offsets", options.offsets},
                                                  {"the rotary angles", options.rotary}};
  for (const named_array& output : outputs) {
    detail::check_distinct_elements(operation, output.name, output.where);
    for (const auto& others : {common, inputs, outputs}) {
      for (const named_array& other : others) {
        if (&other == &output) break;
        detail::check_apart(operation, output.name, output.where, other.name, other.where);
      }
    }
  }
}

// The host cannot read offsets that lie on a device. Wrong ones make the whole output NaN there,
// as a wrong label does a loss. An item is a share of the rows of `y`.
template <class T>
struct offsets_check_kernel {
  static constexpr index_t items = 32;

  array_view<const std::int32_t, 1> offsets;
  index_t keys;
  array_view<T, 4> y;

  template <class Team>
  LOWPREC_LANEWISE void operator()(const Team& team, index_t item) const {
    index_t wrong = 0;
    team.each_index(offsets.size(), [&](index_t i) { wrong += is_misplaced(offsets, i, keys); });
    if (team.reduce(wrong, plus{}) == 0) return;
    const index_t share = ceil_div(y.size(), items);
    team.each_index(smaller(y.size() - item * share, share), [&](index_t i) {
      *locate(y, item * share + i) = T(lane::from_bits(0x7fc00000U));
    });
  }
};

// A forward pass whose arguments have been checked as far as the host can.
template <class Exec, class T>
void run_attention(const Exec& exec, const attention_forward_pass<T>& pass,
                   buffer<std::byte, Exec>& workspace) {
  backend<Exec>::attention(exec, pass, workspace);
  if constexpr (!backend<Exec>::is_host_memory) {
    const auto& offsets = pass.options.offsets;
    if (offsets.size() == 0) return;
    lowprec::launch(exec, offsets_check_kernel<T>::items, offsets.size(),
                    offsets_check_kernel<T>{offsets, pass.sequences() * pass.keys(), pass.y});
  }
}

}  // namespace lowprec::detail
