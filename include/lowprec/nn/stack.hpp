// Blocks that run one after another, and share their memory.
#pragma once

#include <cstddef>
#include <deque>
#include <memory>
#include <tuple>
#include <utility>

#include "lowprec/nn/layer.hpp"

namespace lowprec::nn {

struct stack_settings {
  /// Keeps only each block's input, and runs its forward again for the backward.
  bool recompute = false;
};

/// A `Block` is a module with `forward(x, arguments...)` and `backward(dy)`, over activations of
/// `Rank` axes. The gradients within a block last only until its backward returns, and under
/// `recompute` its activations until its forward does.
template <class Block, class P, class Exec = parallel, std::size_t Rank = 2>
class stack : public module<stack<Block, P, Exec, Rank>> {
 public:
  using activation = typename P::activation;
  using array = array_view<const activation, Rank>;

  explicit stack(const stack_settings& settings = {}, const Exec& exec = {})
      : recomputes_(settings.recompute),
        saved_(exec),
        activations_(exec),
        gradients_(exec),
        workspace_(0, exec),
        passed_back_(exec) {}

  template <class... Arguments>
  Block& emplace_back(Arguments&&... arguments) {
    outputs_.emplace_back(executor());
    return blocks_.emplace_back(std::forward<Arguments>(arguments)...);
  }

  /// Every block gets the arguments. What they refer to must not change before the backward. The
  /// result is valid until the next forward.
  template <class... Arguments>
  array forward(array x, const Arguments&... arguments) {
    detail::check_activations<activation>(name, executor(), "x", x);
    const detail::scoped_value workspace(detail::shared_workspace<Exec>, &workspace_);
    saved_.begin(phase::training);
    if (recomputes_) {
      remember(arguments...);
      x = saved_.save_input(x);
      inputs_.resize(blocks_.size());
      for (std::size_t i = 0; i < blocks_.size(); ++i) {
        inputs_[i] = x;
        x = detail::copy_into(outputs_[i], run_in_arena(i));
      }
    } else {
      for (Block& block : blocks_) x = block.forward(x, arguments...);
    }
    saved_.end();
    return x;
  }

  /// The result is valid until the next backward.
  array backward(array dy) {
    saved_.check(name);
    const detail::scoped_value workspace(detail::shared_workspace<Exec>, &workspace_);
    for (std::size_t i = blocks_.size(); i-- > 0;) {
      if (recomputes_ && i != in_arena_) {
        const detail::scoped_value recomputing(detail::is_recomputing, true);
        run_in_arena(i);
      }
      {
        gradients_.start_over();
        const detail::scoped_value lender(detail::shared_arena<Exec>, &gradients_);
        dy = blocks_[i].backward(dy);
      }
      dy = detail::copy_into(passed_back_, dy);
    }
    saved_.note_backward();
    return dy;
  }

  auto parts() { return std::tie(blocks_); }
  auto begin() { return blocks_.begin(); }
  auto end() { return blocks_.end(); }
  std::size_t size() const { return blocks_.size(); }
  Block& operator[](std::size_t i) { return blocks_[i]; }
  const Block& operator[](std::size_t i) const { return blocks_[i]; }

 private:
  static constexpr const char* name = "stack";
  const Exec& executor() const { return workspace_.executor(); }

  template <class... Arguments>
  static array call(Block& block, const array& x, const void* arguments) {
    return std::apply([&](const auto&... each) { return block.forward(x, each...); },
                      *static_cast<const std::tuple<Arguments...>*>(arguments));
  }

  // In place, once the types are known, so that a warm step allocates nothing.
  template <class... Arguments>
  void remember(const Arguments&... arguments) {
    using all = std::tuple<Arguments...>;
    if (call_ == call<Arguments...>) {
      *static_cast<all*>(arguments_.get()) = all(arguments...);
    } else {
      arguments_ = std::make_shared<all>(arguments...);
      call_ = call<Arguments...>;
    }
  }

  array run_in_arena(std::size_t i) {
    activations_.start_over();
    const detail::scoped_value lender(detail::shared_arena<Exec>, &activations_);
    in_arena_ = blocks_.size();
    const array y = call_(blocks_[i], inputs_[i], arguments_.get());
    in_arena_ = i;
    return y;
  }

  bool recomputes_;
  std::deque<Block> blocks_;
  detail::saved_forward<activation, Exec> saved_;
  detail::arena<Exec> activations_;
  detail::arena<Exec> gradients_;
  buffer<std::byte, Exec> workspace_;
  detail::pass_buffer<activation, Exec> passed_back_;

  // For recomputation.
  std::deque<detail::pass_buffer<activation, Exec>> outputs_;
  std::deque<array> inputs_;
  std::shared_ptr<void> arguments_;
  array (*call_)(Block&, const array&, const void*) = nullptr;
  std::size_t in_arena_ = 0;  // the block whose activations `activations_` holds
};

}  // namespace lowprec::nn
