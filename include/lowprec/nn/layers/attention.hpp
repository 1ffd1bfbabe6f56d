// The attention layers. They have no weights: put a `linear` before them and one after.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <utility>

#include "lowprec/nn/layers/dropout.hpp"
#include "lowprec/nn/layers/kv_cache.hpp"
#include "lowprec/nn/layers/rotary.hpp"
#include "lowprec/ops/attention.hpp"

namespace lowprec {

namespace nn {

struct attention_settings {
  extent heads = 1;
  extent key_heads = 0;             ///< 0 for as many as `heads`.
  std::optional<float> scale = {};  ///< Of the scores. By default `1 / sqrt(a head's width)`.
  float dropout = 0;                ///< Of the probabilities, in training.
  counter seed = 0;
  std::optional<counter> rank = {};  ///< As in `dropout_settings`.
  extent window = 0;                 ///< A query sees only keys nearer than this. 0 means no limit.
};

/// {sequences, keys}, with 0 for the keys that are padding.
using key_mask = array_view<const std::uint8_t, 2>;

/// The rows at which packed sequences start, in ascending order.
using sequence_offsets = array_view<const std::int32_t, 1>;

struct attention_pass {
  bool causal = false;
  key_mask mask = {};
  phase now = phase::training;
  sequence_offsets offsets = {};
};

}  // namespace nn

namespace detail {

// Contiguous rows as {sequences, positions, heads, width}.
template <class T>
array_view<T, 4> as_heads(const array_view<T, 2>& rows, index_t sequences, index_t length,
                          index_t heads) {
  return view(rows.data(), sequences, length, heads, rows.extent(1) / heads);
}

// What the two layers share.
template <class Layer, class P, class Exec>
class attention_layer : public nn::layer<Layer, P, Exec> {
  using T = typename P::activation;

 public:
  template <class Optimizer, class... Group>
  LOWPREC_DETAIL_SETUP void add_to(Optimizer& optimizer, Group... /*group*/) {
    if (dropout_) dropout_->add_to(optimizer);
  }
  LOWPREC_DETAIL_SETUP void list_state(state_list& state) {
    if (dropout_) state.add(dropout_->noise);
    state_table& table = state.table();
    const attention_options& options = saved_.options;
    table.add_setting(this->name() + "@heads", {text_of(heads_, " over ", key_heads_, " of keys")});
    table.add_setting(this->name() + "@scale",
                      {options.scale ? text_of(*options.scale) : "the default"});
    table.add_setting(this->name() + "@window",
                      {options.window > 0 ? text_of(options.window) : "none"});
    table.add_setting(this->name() + "@frequencies", {rotary_ ? rotary_->description() : "none"});
    table.add_setting(this->name() + "@dropout",
                      training_setting(dropout_ ? dropout_->training_rate() : 0));
  }

 protected:
  LOWPREC_DETAIL_SETUP attention_layer(const std::string& name,
                                       const nn::attention_settings& settings, const Exec& exec,
                                       std::optional<nn::rotary_table<Exec>> rotary = {})
      : nn::layer<Layer, P, Exec>(name, exec),
        heads_(positive(name, "heads", settings.heads)),
        key_heads_(positive(name, "key_heads",
                            settings.key_heads == 0 ? settings.heads : settings.key_heads)),
        rotary_(std::move(rotary)),
        statistics_(exec),
        mask_(exec),
        offsets_(exec) {
    saved_.options.scale = settings.scale, saved_.options.window = settings.window;
    if (heads_ % key_heads_ != 0)
      fail(name, heads_, " query heads cannot be divided equally among ", key_heads_, " key heads");
    check_at_least(name, "the window", settings.window, 0);
    if (settings.dropout != 0)
      dropout_.emplace(name, settings.dropout, nn::noise_settings{settings.seed, settings.rank},
                       exec);
  }

  index_t heads() const { return heads_; }
  index_t key_heads() const { return key_heads_; }
  const attention_inputs<T>& saved() const { return saved_; }

  void attend(const qkv<const T>& x, const array_view<T, 2>& y, const nn::attention_pass& pass,
              index_t first_query = 0) {
    const Exec& exec = this->executor();
    const auto [sequences, queries, heads, width] = x.q.shape();
    attention_options& options = saved_.options;
    saved_.x = x;
    options = attention_options{.causal = pass.causal,
                                .first_query = first_query,
                                .scale = options.scale,
                                .key_mask = pass.mask,
                                .window = options.window,
                                .offsets = pass.offsets,
                                .rotary = angles()};
    check_attention(this->name(), exec, x, options);
    if (pass.mask.data() != nullptr) options.key_mask = copy_bytes_into(mask_, pass.mask);
    if (pass.offsets.size() > 0) options.offsets = copy_bytes_into(offsets_, pass.offsets);
    if (dropout_) {
      dropout_->begin_pass(pass.now);
      options.dropout = dropout_->rate();
      options.noise = dropout_->noise.counters(sequences * heads * queries * x.k.extent(1));
    }
    saved_.y = as_heads(y, sequences, queries, heads);
    saved_.statistics = statistics_.shaped({sequences, queries, heads, 2});
    detail::run_attention(exec, saved_, this->workspace());
  }

  void find_gradients(const array_view<const T, 2>& dy, const qkv<T>& dx, bool adds) {
    saved_.options.rotary = angles();  // another layer may have made the table grow, and so move
    const array_view<const T, 4> d_heads(dy.data(), saved_.y.shape());
    const attention_backward_pass<T> pass{saved(), saved_.y, saved_.statistics, d_heads, dx, adds};
    backend<Exec>::attention(this->executor(), pass, this->workspace());
  }

 private:
  array_view<const float, 2> angles() const {
    return rotary_ ? rotary_->angles(saved_.keys()) : array_view<const float, 2>{};
  }

  index_t heads_;
  index_t key_heads_;
  attention_forward_pass<T> saved_;
  std::optional<nn::rotary_table<Exec>> rotary_;
  std::optional<dropout_masks<Exec>> dropout_;
  pass_buffer<float, Exec> statistics_;
  pass_memory<Exec> mask_;
  pass_memory<Exec> offsets_;
};

}  // namespace detail

namespace nn {

/// Self-attention in which a position sees itself and those before it.
template <class P, class Exec = parallel>
class causal_attention : public detail::attention_layer<causal_attention<P, Exec>, P, Exec> {
  using base = detail::attention_layer<causal_attention, P, Exec>;
  friend layer<causal_attention, P, Exec>;

 public:
  using activation = typename P::activation;

  causal_attention(const std::string& name, extent heads, const Exec& exec = {})
      : base(name, {.heads = heads}, exec) {}
  // A template, so that `{4}` means the heads.
  template <class = void>
  causal_attention(const std::string& name, const attention_settings& settings,
                   const Exec& exec = {})
      : base(name, settings, exec) {}
  /// It turns the queries and the keys as it reads them, so no `rotary_embedding` need copy them.
  causal_attention(const std::string& name, const attention_settings& settings,
                   const rotary_table<Exec>& rotary)
      : base(name, settings, rotary.executor(), rotary) {}

  /// `x` has a row for each position of some sequences of `length`. A row is the query, the key and
  /// the value, each of them head after head. The result is as wide as the query, and valid until
  /// the next forward.
  template <class X>
  array_view<const activation, 2> forward(const array_view<X, 2>& x, extent length,
                                          phase now = phase::training, const key_mask& mask = {}) {
    return run(x, length, {.causal = true, .mask = mask, .now = now});
  }

  /// The same for sequences of any lengths that lie end to end, with no padding.
  template <class X>
  array_view<const activation, 2> forward(const array_view<X, 2>& x,
                                          const sequence_offsets& offsets,
                                          phase now = phase::training) {
    return run(x, detail::larger(x.extent(0), 1), {.causal = true, .now = now, .offsets = offsets});
  }

  /// The same for positions that follow those in `cache`, which they join. It has no backward. A
  /// mask covers the old positions and the new.
  template <class X>
  array_view<const activation, 2> forward(const array_view<X, 2>& x, extent length,
                                          kv_cache<P, Exec>& cache, const key_mask& mask = {}) {
    const auto y = begin(x, length, phase::evaluation);
    const index_t known = cache.length();
    if (mask.data() != nullptr)
      detail::check_shape(this->name(), "the key mask", mask,
                          {x.extent(0) / length, known + length});
    is_behind_cache_ = true;
    this->attend(cache.append(split(array_view<const activation, 2>(x), length)), y,
                 {.causal = true, .mask = mask, .now = phase::evaluation}, known);
    return this->end_forward(y);
  }

 private:
  index_t all_heads() const { return this->heads() + 2 * this->key_heads(); }

  template <class X>
  auto begin(const array_view<X, 2>& x, index_t length, phase now) {
    detail::check_sequences(this->name(), x, length);
    if (x.extent(1) % all_heads() != 0 || x.extent(1) == 0) {
      detail::fail(this->name(), "x ", detail::shape_text(x),
                   " must have a width that divides into ", all_heads(),
                   " heads of one width: ", this->heads(), " of queries, then ", this->key_heads(),
                   " each of keys and values");
    }
    return this->begin_forward(x, {x.extent(0), x.extent(1) / all_heads() * this->heads()}, now);
  }

  template <class X>
  auto run(const array_view<X, 2>& x, index_t length, const attention_pass& pass) {
    const auto y = begin(x, length, pass.now);
    is_behind_cache_ = false;
    this->attend(split(this->save_input(x), length), y, pass);
    return this->end_forward(y);
  }

  template <class T>
  qkv<T> split(const array_view<T, 2>& rows, index_t length) const {
    const auto all = detail::as_heads(rows, rows.extent(0) / length, length, all_heads());
    const index_t queries = this->heads();
    const index_t keys = this->key_heads();
    return {detail::sliced(all, 2, 0, queries), detail::sliced(all, 2, queries, keys),
            detail::sliced(all, 2, queries + keys, keys)};
  }

  void propagate(const array_view<const activation, 2>& dy, const array_view<activation, 2>& dx,
                 const backward_options& options) {
    if (is_behind_cache_) detail::fail(this->name(), "a forward with a cache has no backward");
    if (options.input == write::skip) return;
    this->find_gradients(dy, split(dx, this->saved().queries()), options.input == write::add);
  }

  bool is_behind_cache_ = false;
};

/// Attention over separate queries, keys and values. `backward` gives the queries' gradient.
template <class P, class Exec = parallel>
class scaled_dot_product_attention
    : public detail::attention_layer<scaled_dot_product_attention<P, Exec>, P, Exec> {
  using base = detail::attention_layer<scaled_dot_product_attention, P, Exec>;
  friend layer<scaled_dot_product_attention, P, Exec>;

 public:
  using activation = typename P::activation;
  using rows = array_view<const activation, 2>;

  scaled_dot_product_attention(const std::string& name, const attention_settings& settings,
                               const Exec& exec = {})
      : base(name, settings, exec), dk_(exec), dv_(exec) {}

  /// Each has a row for each position of `sequences` sequences, head after head. The result is
  /// valid until the next forward.
  rows forward(const rows& q, const rows& k, const rows& v, extent sequences,
               const attention_pass& pass = {}) {
    detail::positive(this->name(), "sequences", sequences);
    check("q", q, sequences, this->heads());
    check("k", k, sequences, this->key_heads());
    check("v", v, sequences, this->key_heads());
    const auto y = this->begin_forward(
        q, {q.extent(0), v.extent(1) / this->key_heads() * this->heads()}, pass.now);
    k_ = this->save_input(k);
    v_ = this->save_input(v);
    this->attend(as_qkv(this->save_input(q), k_, v_, sequences), y, pass);
    return this->end_forward(y);
  }

  /// From the latest backward, and valid until the next.
  rows key_gradient() const { return reshaped(dk_.latest(), k_.extent(0), k_.extent(1)); }
  rows value_gradient() const { return reshaped(dv_.latest(), v_.extent(0), v_.extent(1)); }

 private:
  void check(std::string_view role, const rows& x, index_t sequences, index_t heads) const {
    this->check_second_input(role, x);
    if (x.extent(0) % sequences != 0 || x.extent(1) % heads != 0)
      detail::fail(this->name(), role, " ", detail::shape_text(x), " must divide evenly into ",
                   sequences, " sequences along its rows, and ", heads, " heads along its width");
  }

  template <class T>
  qkv<T> as_qkv(const array_view<T, 2>& q, const array_view<T, 2>& k, const array_view<T, 2>& v,
                index_t sequences) const {
    const auto of = [&](const array_view<T, 2>& x, index_t heads) {
      return detail::as_heads(x, sequences, x.extent(0) / sequences, heads);
    };
    return {of(q, this->heads()), of(k, this->key_heads()), of(v, this->key_heads())};
  }

  void propagate(const rows& dy, const array_view<activation, 2>& dq,
                 const backward_options& options) {
    if (options.input != write::overwrite)
      detail::fail(this->name(), "the option `input` must be write::overwrite");
    const auto dk = dk_.shaped(k_.shape());
    this->find_gradients(dy, as_qkv(dq, dk, dv_.shaped(v_.shape()), this->saved().sequences()),
                         false);
  }

  rows k_;
  rows v_;
  detail::pass_buffer<activation, Exec> dk_;
  detail::pass_buffer<activation, Exec> dv_;
};

}  // namespace nn

}  // namespace lowprec
