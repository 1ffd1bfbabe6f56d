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
#include "lowprec/nn/recomputation_check.hpp"

namespace lowprec::nn {

/// The memory that a stack lends from one block to the next.
enum class sharing {
  nothing,  ///< So that diagnostics see every layer. `recompute` shares gradients even so.
  gradients,
  all  ///< Also the outputs that no layer has saved for its backward.
};

struct stack_settings {
  /// Keeps only each block's input, and runs its forward again for the backward.
  bool recompute = false;
  sharing shares = sharing::gradients;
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
        shares_(settings.shares),
        saved_(exec),
        arena_(exec),
        workspace_(0, exec),
        passed_back_(exec),
        check_(exec) {}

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
    if (arena_.holds(x.data()))
      detail::fail(name, "x is memory that this forward will overwrite; copy it");
    saved_.begin(phase::training);
    if (recomputes_) {
      bind(arguments...);
      x = saved_.save_input(x);
      inputs_.resize(blocks_.size());
      for (std::size_t i = 0; i < blocks_.size(); ++i) {
        inputs_[i] = x;
        x = detail::copy_into(outputs_[i], run_alone(i));
      }
    } else if (shares_ == sharing::all) {
      start_arena();
      for (Block& block : blocks_) x = in_arena([&] { return block.forward(x, arguments...); });
    } else {
      arena_.start_over();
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
        if (i + 1 == blocks_.size()) dy = detail::copy_into(passed_back_, dy);
        check_.compare(i, run_alone(i).data(), outputs_[i].latest(), passed_back_.latest());
      }
      if (shares_ == sharing::nothing && !recomputes_) {
        dy = blocks_[i].backward(dy);
        continue;
      }
      {
        arena_.reclaim();
        arena_.reclaim_up_to(detail::lifetime::step);
        const detail::scoped_value lender(detail::shared_arena<Exec>, &arena_);
        dy = blocks_[i].backward(dy);
      }
      dy = detail::copy_into(passed_back_, dy);
    }
    check_.note_backward();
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

  void start_arena() {
    arena_.start_over();
    arena_.reclaim_up_to(shares_ == sharing::all ? detail::lifetime::unless_saved
                                                 : detail::lifetime::block);
  }

  array in_arena(const auto& forward) {
    const detail::scoped_value lender(detail::shared_arena<Exec>, &arena_);
    const array y = forward();
    detail::keep_for_step(detail::record_of(y.data()));
    arena_.reclaim();
    return y;
  }

  array run_alone(std::size_t i) {
    start_arena();
    in_arena_ = blocks_.size();
    const array y = in_arena([&] { return forward_->run(blocks_[i], inputs_[i]); });
    in_arena_ = i;
    return y;
  }

  bool recomputes_;
  sharing shares_;
  std::deque<Block> blocks_;
  detail::saved_forward<activation, Exec> saved_;
  detail::arena<Exec> arena_;
  buffer<std::byte, Exec> workspace_;
  detail::pass_buffer<activation, Exec> passed_back_;

  // For recomputation.
  std::deque<detail::pass_buffer<activation, Exec>> outputs_;
  std::deque<array> inputs_;
  std::unique_ptr<any_forward> forward_;
  std::deque<detail::pass_memory<Exec>> copies_;
  detail::recomputation_check<activation, Exec> check_;
  std::size_t in_arena_ = 0;  // the block whose activations `arena_` holds
};

}  // namespace lowprec::nn
