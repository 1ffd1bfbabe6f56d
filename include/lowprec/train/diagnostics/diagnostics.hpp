// Watches an optimizer's steps, and any other arrays that it is shown.
#pragma once

#include <concepts>
#include <cstddef>
#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "lowprec/train/diagnostics/findings.hpp"
#include "lowprec/train/diagnostics/recorder.hpp"
#include "lowprec/train/diagnostics/stored.hpp"
#include "lowprec/train/optimizer/optimizer.hpp"

namespace lowprec {

/// Finds out what precision is costing a run, without changing a bit of it. A watched step waits
/// for the executor. Copies are the same record.
class diagnostics {
 public:
  LOWPREC_DETAIL_ON_DEMAND
  explicit diagnostics(const diagnostics_settings& settings = {})
      : self_(std::make_shared<detail::recording>(detail::recording{settings})) {
    detail::check_at_least("diagnostics", "every", settings.every, 1);
  }

  /// Records each step from now on. Add tensors in the order of the forward pass.
  template <class P, class Rule, class Exec>
  void watch(optimizer<P, Rule, Exec>& watched) {
    auto& step = detail::optimizer_access::core_of(watched);
    if (self_->is_watching)
      detail::fail("diagnostics::watch",
                   "it already watches an optimizer; give each its own diagnostics");
    if (step.observe)
      detail::fail("diagnostics::watch",
                   "another diagnostics object already watches this optimizer");
    self_->is_watching = true;
    self_->run.scaler_adapts = !std::derived_from<typename P::scaler, detail::fixed_scale>;
    using core = detail::typed_core<P, Rule, Exec>;
    using probe = detail::tensor_probe<Exec>;
    step.observe = [self = self_, &step] {
      detail::recorder(*self, step.exec)
          .record_step(step, {probe::template of<core, detail::tensor_types<P, false>>(),
                              probe::template of<core, detail::tensor_types<P, true>>()});
    };
  }

  /// Measures any contiguous array, before the step that it belongs to. Of those that are not
  /// finite, the first is blamed for a skip, so observe them in the order that they were computed.
  template <class Exec, class T, std::size_t Rank>
  void observe(const Exec& exec, std::string_view name, const array_view<T, Rank>& values) {
    detail::check_element_types<std::remove_const_t<T>>();
    detail::check_contiguous("diagnostics::observe", name, values);
    detail::check_reach("diagnostics::observe", exec, name, values);
    if (values.size() == 0 || !self_->is_measuring()) return;
    detail::recorder(*self_, exec)
        .observe(name, detail::array_probe<Exec>::template of<std::remove_const_t<T>>(),
                 values.data(), values.size());
  }

  /// Observes "NAME.output" of layers in forward order, and then "NAME.input_gradient" backwards.
  /// Of a module such as a `sequential`, it takes the layers that have parameters. It includes
  /// `observe_products`.
  template <class... Layers>
  void observe_layers(const Layers&... layers) {
    observe_products(layers...);
    if (!self_->is_measuring()) return;
    std::vector<std::function<void()>> backwards;
    const auto take = [&](const auto& layer) {
      observe(layer.executor(), layer.name() + ".output", layer.output());
      backwards.emplace_back([&] {
        observe(layer.executor(), layer.name() + ".input_gradient", layer.input_gradient());
      });
    };
    const auto take_all = [&](const auto& given) {
      if constexpr (requires { given.output(); }) {
        take(given);
      } else {
        given.for_each_layer([&](const auto& layer) {
          if constexpr (requires { layer.output(), layer.has_parts(); }) {
            if (layer.has_parts()) take(layer);
          }
        });
      }
    };
    (take_all(layers), ...);
    for (; !backwards.empty(); backwards.pop_back()) backwards.back()();
  }

  /// Makes these layers or modules measure the errors of their matrix products, in the second step
  /// and then once in `every` steps. Call it in each step, after the backward pass.
  template <class... Layers>
  void observe_products(const Layers&... layers) {
    (take_product_errors(layers), ...);
  }

  /// What went wrong, if anything, with causes before their effects.
  LOWPREC_DETAIL_ON_DEMAND
  std::vector<finding> findings() const { return detail::examiner<>(self_->run).findings(); }

  const std::string& name() const { return self_->settings.name; }
  const std::vector<array_statistics>& arrays() const { return self_->run.arrays; }
  const std::vector<layer_statistics>& layers() const { return self_->run.layers; }
  /// At most 1,024 periods that cover every step.
  const std::vector<period>& history() const { return self_->run.history; }

  LOWPREC_DETAIL_ON_DEMAND
  LOWPREC_DETAIL_SETUP void list_state(state_list& state) {
    detail::list_record(state.table(), self_->run);
    state.table().after_loading.emplace_back([self = self_] {
      self->places.clear();
      for (const array_statistics& each : self->run.arrays)
        self->places[detail::recording::key(each.name, each.role)] =
            static_cast<std::size_t>(&each - self->run.arrays.data());
      self->first_overflow = -1;
    });
  }

 private:
  template <class Module>
  void take_product_errors(const Module& given) {
    if constexpr (requires { given.product_errors(); }) {
      self_->take_errors(given.name(), given.product_errors());
    } else if constexpr (requires { given.has_parts(); }) {
      given.for_each_layer([&](const auto& layer) { take_product_errors(layer); });
    }
  }

  std::shared_ptr<detail::recording> self_;
};

}  // namespace lowprec
