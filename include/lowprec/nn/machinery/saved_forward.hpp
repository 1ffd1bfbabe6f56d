// A layer saves one forward pass. This checks that a backward pass is matched with that one.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <string_view>
#include <utility>
#include <vector>

#include "lowprec/core/pass_memory.hpp"
#include "lowprec/nn/pass_info.hpp"
#include "lowprec/ops/elementwise.hpp"
#include "lowprec/train/fp8/quantizer.hpp"

namespace lowprec::detail {

template <class T, std::size_t Rank, class Exec>
array_view<const T, Rank> copy_into(pass_buffer<T, Exec>& memory,
                                    const array_view<const T, Rank>& x) {
  const auto copy = memory.shaped(x.shape());
  transform_arrays(memory.executor(), x.size(), identity{}, exact{}, no_saturate{}, copy.data(),
                   x.data());
  return copy;
}

struct copy_bytes_body {
  const std::uint8_t* source;
  std::uint8_t* target;

  template <class Team>
  LOWPREC_LANEWISE void operator()(const Team& team, index_t begin, index_t end) const {
    team.each(begin, end, [&](const typename Team::cursor& at) LOWPREC_INLINE {
      at.store_words(target, at.load_words(source));
    });
  }
};

// The same for elements of any type.
template <class T, std::size_t Rank, class Exec>
array_view<const T, Rank> copy_bytes_into(pass_memory<Exec>& memory,
                                          const array_view<const T, Rank>& x) {
  const index_t bytes = x.size() * index_t{sizeof(T)};
  void* const copy = memory.take(bytes);
  launch_ranges(memory.executor(), bytes,
                copy_bytes_body{reinterpret_cast<const std::uint8_t*>(x.data()),
                                static_cast<std::uint8_t*>(copy)});
  return {static_cast<const T*>(copy), x.shape()};
}

[[noreturn]] inline void fail_for_changed_weights(std::string_view layer) {
  fail(layer, "its weights have changed since the forward; step or load only after the backward");
}

template <class T, class Exec>
class saved_forward {
 public:
  explicit saved_forward(const Exec& exec) { copies_.emplace_back(exec); }

  void begin(phase now) {
    is_recomputation_ = nn::current_pass().is_recomputation;
    if (is_recomputation_ && has_stale(weights_)) fail_for_changed_weights("stack");
    inputs_.clear();
    weights_.clear();
    if (is_recomputation_) return;
    const bool is_training = now == phase::training;
    // A forward that no backward followed may have been for inference, or may still expect one.
    const bool replaces = state_ == state::waiting;
    const bool replaces_training = replaces && (is_training_ || replaced_training_forward_);
    // Evaluation in between training steps is the one case that is known to expect none.
    replaced_pending_forward_ = replaces_training || (replaces && !is_training);
    replaced_training_forward_ = replaces_training && !is_training;
    is_training_ = is_training;
    state_ = state::none;
  }

  // A forward that throws never gets here, and so leaves nothing for a backward.
  void end() {
    if (!is_recomputation_) state_ = state::waiting;
  }

  // Returns where the backward pass finds `x`. Another layer's output is watched, and the user's
  // memory, where no write can be seen, is copied.
  template <std::size_t Rank>
  array_view<const T, Rank> save_input(const array_view<const T, Rank>& x) {
    if (copies_.size() == inputs_.size()) copies_.emplace_back(Exec(copies_[0].executor()));
    shared_record owner = record_of(x.data());
    const bool is_watched = owner != nullptr;
    keep_for_step(owner);
    inputs_.emplace_back(std::move(owner));
    return is_watched ? x : copy_into(copies_[inputs_.size() - 1], x);
  }

  template <class Parameter>
  void save_weights(const Parameter& weights) {
    weights_.push_back(weights.stamp());
    if constexpr (requires { weights.note_forward(); }) {
      if (is_training_ && !is_recomputation_) weights.note_forward();
    }
  }

  void check(std::string_view layer, bool reads_weights = false) {
    if (state_ == state::none) fail(layer, "backward needs a forward before it");
    if (replaced_training_forward_) {
      state_ = state::none;
      fail(layer, "a forward in another phase has replaced the training forward that this ",
           "backward belongs to; evaluate only after the backward");
    }
    if (state_ == state::used && replaced_pending_forward_) {
      fail(layer, "it ran forward twice and then backward twice, but it saves only its latest ",
           "forward; use one object for each place in the net, and finish one batch before the "
           "next");
    }
    if (has_stale(inputs_)) {
      state_ = state::none;
      fail(layer, "its input has changed since the forward, because the layer that made it has ",
           "run again or was destroyed");
    }
    if (reads_weights && has_stale(weights_)) fail_for_changed_weights(layer);
  }

  void note_backward() { state_ = state::used; }
  bool is_waiting() const { return state_ == state::waiting; }

 private:
  static bool has_stale(const std::vector<version_stamp>& stamps) {
    return std::any_of(stamps.begin(), stamps.end(),
                       [](const version_stamp& each) { return each.is_stale(); });
  }

  enum class state { none, waiting, used };

  state state_ = state::none;
  bool is_training_ = false;
  bool is_recomputation_ = false;
  bool replaced_pending_forward_ = false;  // which may still expect its backward
  bool replaced_training_forward_ = false;
  std::vector<version_stamp> inputs_;
  std::vector<version_stamp> weights_;
  std::vector<pass_buffer<T, Exec>> copies_;  // one for each input
};

}  // namespace lowprec::detail
