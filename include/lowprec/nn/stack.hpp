// Blocks that run one after another, and share their memory.
#pragma once

#include <cstddef>
#include <deque>
#include <memory>
#include <optional>
#include <tuple>
#include <type_traits>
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

  /// Every block gets the arguments. For recomputation they are copied, a view with its elements.
  /// The result is valid until the next forward.
  template <class... Arguments>
  array forward(array x, const Arguments&... arguments) {
    detail::check_activations<activation>(name, executor(), "x", x);
    const detail::scoped_value workspace(detail::shared_workspace<Exec>, &workspace_);
    saved_.begin(phase::training);
    if (recomputes_) {
      bind(arguments...);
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

  // A block's forward, with the arguments of the latest pass.
  struct any_forward {
    virtual ~any_forward() = default;
    virtual array run(Block& block, const array& x) const = 0;
    virtual const void* type() const = 0;
  };

  template <class... Arguments>
  struct bound_forward final : any_forward {
    static inline char tag;
    std::optional<std::tuple<Arguments...>> arguments;

    array run(Block& block, const array& x) const override {
      return std::apply([&](const auto&... each) { return block.forward(x, each...); }, *arguments);
    }
    const void* type() const override { return &tag; }
  };

  // In place, once the types are known, so that a warm step allocates nothing.
  template <class... Arguments>
  void bind(const Arguments&... arguments) {
    using bound = bound_forward<Arguments...>;
    if (!forward_ || forward_->type() != &bound::tag) forward_ = std::make_unique<bound>();
    while (copies_.size() < sizeof...(Arguments)) copies_.emplace_back(executor());
    [[maybe_unused]] auto copy = copies_.begin();
    static_cast<bound&>(*forward_).arguments.emplace(
        std::tuple<Arguments...>{kept(arguments, *copy++)...});
  }

  // The user may write to an array before the backward, so a recomputation reads a copy.
  template <class Argument>
  Argument kept(const Argument& argument, detail::pass_memory<Exec>& copy) const {
    if constexpr (!detail::is_view<Argument>) {
      return argument;
    } else if constexpr (std::is_const_v<typename Argument::element_type>) {
      if (argument.size() == 0) return argument;
      detail::check_contiguous(name, "an argument", argument);
      detail::check_reach(name, executor(), "an argument", argument);
      return detail::copy_bytes_into(copy, argument);
    } else {
      detail::fail(name, "under recompute, a view among the arguments must be of const elements");
    }
  }

  array run_in_arena(std::size_t i) {
    activations_.start_over();
    const detail::scoped_value lender(detail::shared_arena<Exec>, &activations_);
    in_arena_ = blocks_.size();
    const array y = forward_->run(blocks_[i], inputs_[i]);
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
  std::unique_ptr<any_forward> forward_;
  std::deque<detail::pass_memory<Exec>> copies_;
  std::size_t in_arena_ = 0;  // the block whose activations `activations_` holds
};

}  // namespace lowprec::nn
