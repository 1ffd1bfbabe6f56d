// The recipes that choose a tensor's fp8 scale from one step to the next.
#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>

#include "lowprec/core/buffer.hpp"
#include "lowprec/core/pass_memory.hpp"
#include "lowprec/core/state.hpp"
#include "lowprec/ops/quantize/quantize.hpp"
#include "lowprec/train/optimizer/rank_state.hpp"

namespace lowprec {

/// The scale fits the largest magnitude (amax) of recent steps, so a tensor is read once. A tensor
/// that is far smaller than that is read again, and gets a scale of its own.
struct fp8_delayed {};
/// The scale fits the tensor itself, which is read twice.
struct fp8_current {};

template <class T>
concept fp8_recipe = std::same_as<T, fp8_delayed> || std::same_as<T, fp8_current>;

struct fp8_settings {
  extent history = 1024;  ///< How many steps `fp8_delayed` remembers.
  extent margin = 0;      ///< The scale leaves room for values 2^margin times as large.
};

/// What a pass over a model is for. Only training changes what a model remembers of its steps.
enum class phase {
  training,
  evaluation,
  calibration,  ///< As evaluation, while layers record the range of their inputs.
};

namespace detail {

inline fp8_settings checked(std::string_view owner, const fp8_settings& settings) {
  constexpr index_t longest = 1 << 20;
  if (settings.history < 1 || settings.history > longest) {
    fail(owner, "history must be from 1 to ", longest, ", not ", settings.history);
  }
  check_margin(owner, settings.margin);
  return settings;
}

struct fp8_scale_state {
  float scale = 1;       // of the latest result
  float remembered = 0;  // the largest of the history
  float measured = 0;    // the largest finite magnitude, where nothing is remembered
  float seen = 0;        // the largest magnitude of all
  std::int64_t records = 0;
  std::int64_t clamped = 0;

  LOWPREC_HOST_DEVICE bool has_history() const { return lane::to_bits(remembered) != 0; }

  // After the first pass: the amax that the tensor needs a second pass with, or a negative number.
  // An outlier in the history would otherwise push every later tensor into underflow.
  template <class T>
  LOWPREC_HOST_DEVICE float own_amax() const {
    constexpr int binades =
        std::numeric_limits<T>::max_exponent - std::numeric_limits<T>::min_exponent;
    constexpr auto slack = static_cast<float>(std::uint64_t{1} << (binades / 3));
    if (!has_history()) return measured;
    return lane::is_finite(seen) && seen > 0 && seen < remembered / slack ? seen : -1;
  }

  template <class T>
  LOWPREC_HOST_DEVICE float next_scale(index_t margin) const {
    return fitted_scale<T>(own_amax<T>() < 0 ? remembered : own_amax<T>(), margin);
  }
};

template <class From>
struct measure_body {
  const From* source;
  float* amax;

  template <class Team>
  LOWPREC_LANEWISE void operator()(const Team& team, index_t begin, index_t end) const {
    measure_range(team, source, begin, end, amax);
  }
};

// The first pass quantises with the history's scale, or measures if there is none. The second
// quantises with the tensor's own, if it has to. A recomputation takes the scale that they chose.
enum class recipe_pass { first, second, recomputation };

template <class From, class T, class Rounding>
struct recipe_body {
  const From* source;
  T* target;
  fp8_scale_state* state;
  index_t margin;
  Rounding rounding;
  recipe_pass pass;

  template <class Team>
  LOWPREC_LANEWISE void operator()(const Team& team, index_t begin, index_t end) const {
    const bool is_first_pass = pass == recipe_pass::first;
    if (is_first_pass && !state->has_history())
      return measure_range(team, source, begin, end, &state->measured);
    const float amax = is_first_pass ? state->remembered : state->own_amax<T>();
    const bool repeats = pass == recipe_pass::recomputation;
    if (amax < 0 && !repeats) return;
    quantize_range<T>(team, source, target, begin, end,
                      repeats ? state->scale : fitted_scale<T>(amax, margin), prepare(rounding),
                      repeats ? range_watch{} : range_watch{&state->seen, &state->clamped});
  }
};

// Publishes the scale that was used, and takes the tensor's amax into the history. One that is zero
// or not finite says nothing of the next tensor, and is left out.
template <class T>
struct record_kernel {
  fp8_scale_state* state;
  float* history;
  index_t length;
  index_t margin;
  bool records;

  template <class Team>
  LOWPREC_LANEWISE void operator()(const Team& team, index_t /*item*/) const {
    const fp8_scale_state old = *state;
    const bool adds =
        records && length > 0 && lane::is_finite(old.seen) && lane::to_bits(old.seen) != 0;
    const index_t place = adds ? old.records % length : -1;
    typename Team::bits largest = 0U;
    team.each(0, length, [&](const typename Team::cursor& at) LOWPREC_INLINE {
      const auto amax =
          lane::select(at.is(place), typename Team::lanes(old.seen), at.load(history));
      largest = lane::max(largest, lane::to_bits(amax));
    });
    const float remembered = largest_of(team, largest);
    if (!team.leads()) return;
    if (adds) history[place] = old.seen;
    *state = {old.next_scale<T>(margin),    remembered, 0, 0,
              old.records + (adds ? 1 : 0), old.clamped};
  }
};

}  // namespace detail

/// Quantises one tensor of a training loop at each step, and keeps the result. Nothing waits for
/// the executor but `clamped()`.
template <class T, class Recipe = fp8_delayed, class Exec = parallel>
class quantizer {
  static_assert(element<T> && sizeof(T) == 1 && std::numeric_limits<T>::has_quiet_NaN &&
                    std::numeric_limits<T>::is_signed,
                "lowprec: a quantizer's type must be a signed fp8 type, such as lp::float8_e4m3fn");
  static_assert(fp8_recipe<Recipe>,
                "lowprec: the recipe must be lp::fp8_delayed or lp::fp8_current");

 public:
  explicit quantizer(const fp8_settings& settings = {}, const Exec& exec = {})
      : margin_(detail::checked("quantizer", settings).margin),
        values_(exec),
        history_(std::same_as<Recipe, fp8_delayed> ? settings.history : extent{0}, exec),
        state_(std::make_shared<buffer<detail::fp8_scale_state, Exec>>(
            detail::cell(exec, detail::fp8_scale_state{}))) {}

  /// `source` is contiguous. The result is valid until the next call.
  template <class From, std::size_t Rank, class Rounding = nearest_even>
  scaled_view<const T, Rank> quantize(const array_view<From, Rank>& source,
                                      phase now = phase::training, const Rounding& rounding = {}) {
    detail::check_element_types<T, From>();
    detail::check_policies<Rounding, saturate_keep_inf>();
    const Exec& exec = values_.executor();
    detail::check_contiguous("quantizer", "the source", source);
    detail::check_operand("quantizer", exec, "the source", source, "its own result", values_.own());
    const Rounding checked = detail::checked_rounding("quantizer", exec, rounding);
    const auto result = values_.shaped(source.shape());
    // A block that a stack recomputes must get its first scales again, even if a user wrote it.
    return detail::is_recomputing ? requantize_into(result, source, checked)
                                  : quantize_into(result, source, now, checked);
  }

  // For layers, which provide the result's memory and have checked the arguments.
  template <class From, std::size_t Rank, class Rounding = nearest_even>
  scaled_view<const T, Rank> quantize_into(const array_view<T, Rank>& result,
                                           const array_view<From, Rank>& source, phase now,
                                           const Rounding& rounding = {}) {
    run(detail::recipe_pass::first, result, source, rounding);
    run(detail::recipe_pass::second, result, source, rounding);
    record(now == phase::training);
    return {result, view(static_cast<const float*>(&state()->scale), 1)};
  }

  // The latest result again, with its scale.
  template <class From, std::size_t Rank, class Rounding = nearest_even>
  scaled_view<const T, Rank> requantize_into(const array_view<T, Rank>& result,
                                             const array_view<From, Rank>& source,
                                             const Rounding& rounding = {}) {
    run(detail::recipe_pass::recomputation, result, source, rounding);
    return {result, view(static_cast<const float*>(&state()->scale), 1)};
  }

  /// How many finite values have outgrown their scale so far.
  std::int64_t clamped() const { return detail::fetch(values_.executor(), &state()->clamped); }

  /// Once that optimizer is distributed, all ranks have one history: that of their largest amaxes.
  template <class Optimizer>
  LOWPREC_DETAIL_SETUP void add_to(Optimizer& optimizer, const std::string& name) {
    if (history_.size() == 0) return;
    const auto share = [&](const char* part, void* words, index_t count) {
      detail::share_between_ranks(optimizer, {name + part, words, count, state_});
    };
    share(".history", history_.data(), history_.size());
    share(".amax", &state()->remembered, 1);
    share(".records", &state()->records, 2);
  }

  LOWPREC_DETAIL_SETUP void list_state(state_list& list) { list_state(list.table(), "@fp8"); }

  void list_state(detail::state_table& table, const std::string& name) {
    if (history_.size() == 0) return;
    using entry = detail::state_entry;
    const Exec& exec = values_.executor();
    entry history = entry::of(name + ".history", exec, history_.data(), {history_.size()})
                        .or_zeros()
                        .checked_by(detail::is_magnitude);
    history.resets_for_another_shape = true;
    table.add(std::move(history));
    table.add(entry::of(name + ".records", exec, &state()->records).as_count());
    table.add(entry::of(name + ".clamped", exec, &state()->clamped).as_count());
    table.after_loading.emplace_back([this] { record(false); });
  }

 private:
  detail::fp8_scale_state* state() const { return state_->data(); }

  template <class From, std::size_t Rank, class Rounding>
  void run(detail::recipe_pass pass, const array_view<T, Rank>& result,
           const array_view<From, Rank>& source, const Rounding& rounding) {
    launch_ranges(values_.executor(), source.size(),
                  detail::recipe_body<std::remove_const_t<From>, T, Rounding>{
                      source.data(), result.data(), state(), margin_, rounding, pass});
  }

  void record(bool records) {
    launch(values_.executor(), 1, history_.size(),
           detail::record_kernel<T>{state(), history_.data(), history_.size(), margin_, records});
  }

  index_t margin_;
  detail::pass_buffer<T, Exec> values_;
  buffer<float, Exec> history_;
  std::shared_ptr<buffer<detail::fp8_scale_state, Exec>> state_;
};

}  // namespace lowprec
