// A layer's weights and their gradient.
#pragma once

#include <cstddef>
#include <deque>
#include <memory>
#include <optional>
#include <string>
#include <utility>

#include "lowprec/core/buffer.hpp"
#include "lowprec/core/state.hpp"
#include "lowprec/nn/backward_options.hpp"
#include "lowprec/nn/machinery/tied_gradient.hpp"
#include "lowprec/ops/fill.hpp"
#include "lowprec/train/optimizer/registry.hpp"
#include "lowprec/train/precision.hpp"

namespace lowprec::nn {

/// A named tensor of weights with its gradient, in the executor's memory. The gradient takes no
/// memory until it is asked for.
template <class P, std::size_t Rank, class Exec = parallel>
class parameter {
  static_assert(detail::check_precision<P>());
  using gradient_type = typename P::gradient;

 public:
  /// Filled with zeros.
  LOWPREC_DETAIL_SETUP parameter(std::string name, const index_t (&shape)[Rank],
                                 const Exec& exec = {})
      : shared_(std::make_shared<storage>(exec)) {
    shared_->names.push_back(std::move(name));
    shared_->values = shared_->value_memory.for_parameter(shape);
  }

  /// Another name for the weights and the gradient of `tied`.
  LOWPREC_DETAIL_SETUP parameter(std::string name, parameter& tied)
      : shared_(tied.shared_), holder_(shared_->names.size()) {
    if (holder_ == detail::tied_gradient::max_layers)
      detail::fail(name, "at most ", holder_, " parameters can be tied");
    if (!shared_->ties) {
      using watch = detail::fingerprint_watch<typename P::weight, Exec>;
      shared_->ties.emplace(
          shared_->names, record(),
          std::make_unique<watch>(view(shared_->values.data(), size()), executor()));
    }
    shared_->names.push_back(std::move(name));
  }

  parameter(parameter&&) noexcept = default;
  parameter& operator=(parameter&&) noexcept = default;

  /// Draws from the uniform distribution within plus and minus `bound`. The seed and the name fix
  /// the draw, on any back end.
  LOWPREC_DETAIL_SETUP void fill_uniform(float bound, counter seed) {
    lowprec::fill_uniform(executor(), for_writing(), bound, counters(seed));
  }
  /// The same from the normal distribution about zero.
  LOWPREC_DETAIL_SETUP void fill_normal(float deviation, counter seed) {
    lowprec::fill_normal(executor(), for_writing(), deviation, counters(seed));
  }
  void fill(float value) { lowprec::fill(executor(), for_writing(), value); }

  /// Without a gradient, it joins no optimizer and holds only its weights.
  LOWPREC_DETAIL_SETUP void requires_grad(bool is_required) {
    if (!is_required && has_optimizer())
      detail::fail(name(),
                   "it already belongs to an optimizer; call requires_grad(false) before add_to, "
                   "or call the optimizer's freeze");
    shared_->requires_grad = is_required;
    if (!is_required) shared_->gradient_memory = buffer<gradient_type, Exec>(0, executor());
  }
  bool requires_grad() const { return shared_->requires_grad; }

  /// A group is optional. Tied parameters join once, under the first one's name.
  template <class Optimizer, class... Group>
  LOWPREC_DETAIL_SETUP void add_to(Optimizer& optimizer, Group... group) {
    if constexpr (requires { optimizer.contains(name()); }) {
      if (is_tied() && has_optimizer() && optimizer.contains(shared_->names[0])) return;
    }
    shared_->was_left_out = !requires_grad();
    if (requires_grad()) optimizer.add(shared_->names[0], values(), allocated_gradient(), group...);
  }

  LOWPREC_DETAIL_SETUP void list_state(state_list& state) {
    state.table().add_tied_weights(
        detail::state_entry::of(name(), executor(), shared_->values.data(),
                                {shape(), shape() + Rank}),
        {shared_->names.begin(), shared_->names.end()});
  }

  const std::string& name() const { return shared_->names[holder_]; }
  const auto& shape() const { return shared_->values.shape(); }
  index_t size() const { return shared_->values.size(); }
  array_view<typename P::weight, Rank> values() {
    shared_->is_exposed = true;
    return shared_->values;
  }
  array_view<const typename P::weight, Rank> values() const { return shared_->values; }
  array_view<gradient_type, Rank> gradient() { return gradient_to_read(); }
  array_view<const gradient_type, Rank> gradient() const { return gradient_to_read(); }

  /// Zeroes the gradient. Tied layers then start their sum over.
  void zero_grad() {
    lowprec::fill(executor(), allocated_gradient(), 0);
    if (is_tied()) shared_->ties->start_over();
  }

  /// Where a backward pass puts the gradient: nowhere if none is required, and on top of the shares
  /// that tied parameters have left in this pass.
  gradient_target<gradient_type> target(write mode) {
    if (mode == write::skip || !requires_grad()) {
      if (is_tied()) shared_->ties->note_skipped_backward(holder_);
      return {nullptr, false};
    }
    if (shared_->was_left_out && !has_optimizer())
      detail::fail(name(),
                   "no optimizer would update it, because add_to left it out while it required no "
                   "gradient; call add_to on it again");
    const bool adds = mode == write::add;
    return {allocated_gradient().data(),
            is_tied() ? shared_->ties->note_backward(holder_, adds) : adds};
  }

  /// The same as a backward function of `ops/` takes it.
  gradient_view<gradient_type, Rank> gradient_for(write mode) {
    const auto [data, adds] = target(mode);
    if (data == nullptr) return {};
    return {{data, shape()}, adds};
  }

  // For the layers.
  detail::parameter_record& record() const { return *shared_->value_memory.record()->parameter; }
  void note_write() { shared_->value_memory.record()->note_write(); }
  detail::version_stamp stamp() const {
    return detail::version_stamp(shared_->value_memory.record());
  }
  bool may_differ_from(const detail::version_stamp& earlier) const {
    return shared_->is_exposed || earlier.is_stale();
  }
  bool is_tied() const { return shared_->ties.has_value(); }
  void note_forward() const {
    if (is_tied()) shared_->ties->note_forward(holder_);
  }
  const Exec& executor() const { return shared_->gradient_memory.executor(); }

 private:
  struct storage {
    explicit storage(const Exec& exec) : value_memory(exec), gradient_memory(0, exec) {}

    std::deque<std::string> names;  // of the parameters that hold it
    detail::tracked_buffer<typename P::weight, Exec> value_memory;
    buffer<gradient_type, Exec> gradient_memory;
    array_view<typename P::weight, Rank> values;
    std::optional<detail::tied_gradient> ties;
    bool requires_grad = true;
    bool was_left_out = false;  // by the latest `add_to`
    bool is_exposed = false;    // somebody has a view to write through, which no stamp would show
  };

  bool has_optimizer() const { return record().optimizers > 0; }
  array_view<gradient_type, Rank> allocated_gradient() const {
    if (!requires_grad()) detail::fail(name(), "it requires no gradient, so it has none");
    return shared_->gradient_memory.shaped(shape());
  }
  array_view<gradient_type, Rank> gradient_to_read() const {
    if (is_tied()) shared_->ties->note_read();
    return allocated_gradient();
  }
  array_view<typename P::weight, Rank> for_writing() {
    return shared_->value_memory.for_writing(shape());
  }
  // An optimizer rounds this tensor with the same stream, from step 1 on.
  stochastic counters(counter seed) const { return {seed, detail::stream_of(name()), 0}; }

  std::shared_ptr<storage> shared_;
  std::size_t holder_ = 0;
};

}  // namespace lowprec::nn
