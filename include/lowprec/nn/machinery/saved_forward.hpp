// A layer saves one forward pass. This checks that a backward pass is matched with that one.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <string_view>
#include <utility>
#include <vector>

#include "lowprec/core/pass_memory.hpp"
#include "lowprec/ops/launch.hpp"
#include "lowprec/train/fp8/quantizer.hpp"

namespace lowprec::detail {

template <class T>
struct copy_body {
  const T* source;
  T* target;

  template <class Team>
  LOWPREC_LANEWISE void operator()(const Team& team, index_t begin, index_t end) const {
    team.each(begin, end, [&](const typename Team::cursor& at) LOWPREC_INLINE {
      at.store(target, at.load(source), exact{});
    });
  }
};

template <class T, std::size_t Rank, class Exec>
array_view<const T, Rank> copy_into(pass_buffer<T, Exec>& memory,
                                    const array_view<const T, Rank>& x) {
  const auto copy = memory.shaped(x.shape());
  launch_ranges(memory.executor(), x.size(), copy_body<T>{x.data(), copy.data()});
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

template <class T, class Exec>
class saved_forward {
 public:
  explicit saved_forward(const Exec& exec) : input_copy_(exec) {}

  void begin(phase now) {
    if (is_recomputing && has_stale(weights_))
      fail("stack", "weights have changed since the forward; step or load after the backward");
    input_ = {};
    weights_.clear();
    if (is_recomputing) return;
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

  // Until this, as after an exception, there is no forward.
  void end() {
    if (!is_recomputing) state_ = state::waiting;
  }

  // Returns where the backward pass finds `x`. Another layer's output is watched, and the user's
  // memory, where no write can be seen, is copied.
  template <std::size_t Rank>
  array_view<const T, Rank> save_input(const array_view<const T, Rank>& x) {
    if (shared_record owner = record_of(x.data())) {
      keep_for_step(owner);
      input_ = version_stamp(std::move(owner));
      return x;
    }
    return copy_into(input_copy_, x);
  }

  template <class Parameter>
  void save_weights(const Parameter& weights) {
    weights_.push_back(weights.stamp());
    if constexpr (requires { weights.note_forward(); }) {
      if (is_training_ && !is_recomputing) weights.note_forward();
    }
  }

  void check(std::string_view layer, bool reads_weights = false) {
    if (state_ == state::none) fail(layer, "backward needs a forward before it");
    if (replaced_training_forward_) {
      state_ = state::none;
      fail(layer, "a forward outside training has replaced the training forward that this ",
           "backward belongs to; evaluate after the backward");
    }
    if (state_ == state::used && replaced_pending_forward_) {
      fail(layer, "two backwards follow two forwards, but a layer saves only its latest forward; ",
           "use one object for each place in the net, and finish a batch before the next");
    }
    if (input_.is_stale()) {
      state_ = state::none;
      fail(layer, "its input has changed since the forward, because the layer that made it has ",
           "run again or was destroyed");
    }
    if (reads_weights && has_stale(weights_))
      fail(layer, "its weights have changed since the forward; step or load after the backward");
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
  bool replaced_pending_forward_ = false;  // which may still expect its backward
  bool replaced_training_forward_ = false;
  version_stamp input_;
  std::vector<version_stamp> weights_;
  pass_buffer<T, Exec> input_copy_;
};

}  // namespace lowprec::detail
