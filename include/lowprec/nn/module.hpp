// What layers and models share: parts, listed once, that join optimizers and checkpoints.
#pragma once

#include <tuple>
#include <utility>

#include "lowprec/core/state.hpp"

namespace lowprec::nn {

/// A base for a class whose member `parts()` returns `std::tie` of its parameters, its layers, its
/// other modules and ranges of them, in the order of the forward pass.
template <class Derived>
class module {
 public:
  /// Registers every parameter with an optimizer. A group is optional.
  template <class Optimizer, class... Group>
  LOWPREC_DETAIL_SETUP void add_to(Optimizer& optimizer, Group... group) {
    for_each_part([&](auto& part) { part.add_to(optimizer, group...); });
  }

  LOWPREC_DETAIL_SETUP void list_state(state_list& state) {
    for_each_part([&](auto& part) { state.add(part); });
    std::apply([&](auto&... parts) { (note_if_lacking(parts, state), ...); },
               static_cast<Derived&>(*this).parts());
  }

  /// Sets it for every parameter.
  LOWPREC_DETAIL_SETUP void requires_grad(bool is_required) {
    for_each_part([&](auto& part) { part.requires_grad(is_required); });
  }

  /// Calls `f` with each layer, at any depth. A layer is a part that has a `name()` and is no
  /// parameter.
  template <class F>
  void for_each_layer(const F& f) {
    for_each_part([&](auto& part) {
      if constexpr (!requires { part.name(); }) {
        part.for_each_layer(f);
      } else if constexpr (!requires { part.gradient(); }) {
        f(part);
      }
    });
  }

  template <class F>
  void for_each_layer(const F& f) const {
    const_cast<module&>(*this).for_each_layer([&](const auto& layer) { f(layer); });
  }

  static std::tuple<> parts() { return {}; }
  static constexpr bool has_parts() {
    return std::tuple_size_v<std::remove_cvref_t<decltype(std::declval<Derived&>().parts())>> > 0;
  }

 private:
  template <class F>
  void for_each_part(const F& f) {
    std::apply([&](auto&... parts) { (visit(parts, f), ...); },
               static_cast<Derived&>(*this).parts());
  }

  template <class Part>
  static void note_if_lacking([[maybe_unused]] Part& part, [[maybe_unused]] state_list& state) {
    if constexpr (requires { part.gradient(), part.name(); }) {
      if (part.size() == 0) state.table().add_lacking(part.name());
    }
  }

  // Leaves out what a layer does without: an empty bias, or an empty `std::optional`.
  template <class Part, class F>
  static void visit(Part& part, const F& f) {
    if constexpr (requires { part.begin(); }) {
      for (auto& each : part) visit(each, f);
    } else if constexpr (requires { part.has_value(); }) {
      if (part.has_value()) visit(*part, f);
    } else if constexpr (requires { part.gradient(); }) {
      if (part.size() > 0) f(part);
    } else {
      f(part);
    }
  }
};

}  // namespace lowprec::nn
