// Layers that run one after another.
#pragma once

#include <algorithm>
#include <string>
#include <tuple>
#include <utility>

#include "lowprec/nn/layer.hpp"

namespace lowprec::nn {

/// Each layer's output is the next one's input: `nn::sequential net{fc1, relu, fc2}`, from
/// temporaries.
template <class... Layers>
class sequential : public module<sequential<Layers...>> {
  static_assert(sizeof...(Layers) > 0, "lowprec: a sequential needs at least one layer");

 public:
  explicit sequential(Layers... layers) : layers_(std::move(layers)...) {}

  /// The phase goes to the layers that take one.
  template <class X>
  auto forward(const X& x, phase now = phase::training) {
    return forward_from<0>(x, now);
  }

  /// The option `input` is for the first layer, and the others are for all.
  template <class Dy>
  auto backward(const Dy& dy, const backward_options& options = {}) {
    return backward_from<sizeof...(Layers) - 1>(dy, options);
  }

  /// `std::get` of it gives one layer.
  std::tuple<Layers...>& parts() { return layers_; }

 private:
  template <std::size_t I, class X>
  auto forward_from(const X& x, [[maybe_unused]] phase now) {
    if constexpr (I == sizeof...(Layers)) {
      return x;
    } else if constexpr (auto& layer = std::get<I>(layers_); requires { layer.forward(x, now); }) {
      return forward_from<I + 1>(layer.forward(x, now), now);
    } else {
      return forward_from<I + 1>(layer.forward(x), now);
    }
  }

  template <std::size_t I, class Dy>
  auto backward_from(const Dy& dy, const backward_options& options) {
    if constexpr (I == 0) {
      return std::get<0>(layers_).backward(dy, options);
    } else {
      return backward_from<I - 1>(
          std::get<I>(layers_).backward(dy, {write::overwrite, options.weight, options.bias}),
          options);
    }
  }

  std::tuple<Layers...> layers_;
};

/// Sees an array of `Rank` axes as rows, one for each index of the first. Nothing is copied.
template <std::size_t Rank = 4>
class flatten : public module<flatten<Rank>> {
 public:
  explicit flatten(std::string name = "flatten") : name_(std::move(name)) {}

  template <class T>
  array_view<T, 2> forward(const array_view<T, Rank>& x) {
    std::copy_n(x.shape(), Rank, shape_);
    return reshaped(x, shape_[0], row_size());
  }

  template <class T>
  array_view<T, Rank> backward(const array_view<T, 2>& dy,
                               const backward_options& options = {}) const {
    if (options.input == write::add)
      detail::fail(name_, "it returns dy itself, so it cannot take write::add");
    detail::check_shape(name_, "dy", dy, {shape_[0], row_size()});
    detail::check_contiguous(name_, "dy", dy);
    return {dy.data(), shape_};
  }

  const std::string& name() const { return name_; }

 private:
  index_t row_size() const {
    index_t size = 1;
    for (std::size_t axis = 1; axis < Rank; ++axis) size *= shape_[axis];
    return size;
  }

  std::string name_;
  index_t shape_[Rank]{};
};

}  // namespace lowprec::nn
