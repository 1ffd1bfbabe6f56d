// What all layers share: owning their results, and checking the arguments of their passes.
#pragma once

#include <algorithm>
#include <concepts>
#include <cstddef>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "lowprec/core/buffer.hpp"
#include "lowprec/nn/saved_forward.hpp"
#include "lowprec/ops/checks.hpp"
#include "lowprec/train/precision.hpp"

namespace lowprec {
namespace nn {

using lowprec::phase;

/// What a backward pass does with a gradient.
enum class write { overwrite, add, skip };

struct backward_options {
  write input = write::overwrite;
  write weight = write::overwrite;
  write bias = write::overwrite;
};

}  // namespace nn

namespace detail {

// With `auto` here and in its callers, a wrong type meets this message before any other error.
template <class Activation, class Exec, class T, std::size_t Rank>
auto check_activations(std::string_view layer, const Exec& exec, std::string_view role,
                       const array_view<T, Rank>& array) {
  static_assert(std::same_as<const T, const Activation>,
                "lowprec: a layer takes arrays of its policy's activation type");
  check_contiguous(layer, role, array);
  check_reach(layer, exec, role, array);
}

// A device's indices cannot be seen from here, so its kernels answer a wrong one with NaN.
template <class Exec, class Index>
void check_indices(std::string_view layer, const Exec& exec, std::string_view role,
                   const array_view<Index, 1>& indices, index_t count, std::string_view counted) {
  static_assert(std::integral<Index>, "lowprec: labels and indices are integers");
  check_contiguous(layer, role, indices);
  check_reach(layer, exec, role, indices);
  for (index_t row = 0; backend<Exec>::is_host_memory && row < indices.size(); ++row) {
    const auto index = static_cast<index_t>(indices(row));
    if (index < 0 || index >= count) {
      fail(layer, "row ", row, " has ", role, " ", index, ", but there are ", count, " ", counted);
    }
  }
}

inline index_t positive(std::string_view owner, std::string_view setting, index_t value) {
  check_at_least(owner, setting, value, 1);
  return value;
}

// An array as rows along its last axis.
struct row_shape {
  index_t rows = 0;
  index_t columns = 0;

  template <class View>
  static row_shape of(const View& array) {
    const index_t columns = array.extent(View::rank - 1);
    return {columns == 0 ? 0 : array.size() / columns, columns};
  }
};

// `Layer` has `propagate(dy, dx, options)`, which may assume that the shapes are right.
template <class Layer, class P, class Exec>
class layer {
  static_assert(check_precision<P>());

 public:
  using activation = typename P::activation;

  /// Takes the gradient of the latest output and writes that of its input to `dx`.
  template <class Dy, std::size_t Rank>
  void backward(const array_view<Dy, Rank>& dy, const array_view<activation, Rank>& dx,
                const nn::backward_options& options = {}) {
    check_backward(dy, options);
    if (options.input != nn::write::skip) {
      check_gradient("dx", dx, input_shape_);
      detail::check_apart(name_, "dx", dx, "dy", dy);
    }
    static_cast<Layer&>(*this).propagate(array_view<const activation, Rank>(dy), dx, options);
    saved_.note_backward();
  }

  /// The same into the layer's own memory, which is valid until the next backward. If the input's
  /// gradient is skipped, the result is empty.
  template <class Dy, std::size_t Rank>
  array_view<const activation, Rank> backward(const array_view<Dy, Rank>& dy,
                                              const nn::backward_options& options = {}) {
    check_backward(dy, options);
    index_t shape[Rank]{};
    if (options.input != nn::write::skip) {
      // Before that memory grows, and so moves.
      detail::check_apart(name_, "dx", view(input_gradient_), "dy", dy);
      std::copy_n(input_shape_.begin(), Rank, shape);
    }
    const auto dx = input_gradient_.shaped(shape);
    backward(dy, dx, options);
    input_gradient_size_ = dx.size();
    return dx;
  }

  const std::string& name() const { return name_; }
  const Exec& executor() const { return input_gradient_.executor(); }

  /// The latest output, and the latest gradient that `backward` returned, as flat arrays.
  array_view<const activation, 1> output() const {
    return view(output_.memory().data(), output_size_);
  }
  array_view<const activation, 1> input_gradient() const {
    return view(input_gradient_.data(), input_gradient_size_);
  }

  /// For checkpoints. Most layers keep nothing between steps.
  void list_state(state_list& /*state*/) {}

 protected:
  layer(std::string name, const Exec& exec)
      : name_(std::move(name)), output_(exec), input_gradient_(0, exec), saved_(exec) {}

  // Notes the shapes for the backward pass, and returns the memory for the output.
  template <class X, std::size_t Rank>
  auto begin_forward(const array_view<X, Rank>& x, const index_t (&shape)[Rank],
                     phase now = phase::training) {
    check_activations<activation>(name_, executor(), "x", x);
    detail::check_apart(name_, "x", x, "the layer's own output", view(output_.memory()));
    saved_.begin(now);
    output_size_ = 0;
    const auto y = output_.for_writing(shape);
    input_shape_.assign(x.shape(), x.shape() + Rank);
    output_shape_.assign(shape, shape + Rank);
    output_size_ = y.size();
    input_gradient_size_ = 0;
    return y;
  }

  // Where the backward pass finds `x`.
  template <class X, std::size_t Rank>
  array_view<const activation, Rank> save_input(const array_view<X, Rank>& x) {
    return saved_.save_input(array_view<const activation, Rank>(x));
  }

  template <std::size_t Rank>
  array_view<const activation, Rank> end_forward(const array_view<activation, Rank>& y) {
    saved_.end();
    return y;
  }

  saved_forward<activation, Exec>& saved() { return saved_; }

 private:
  template <class Dy, std::size_t Rank>
  auto check_backward(const array_view<Dy, Rank>& dy, const nn::backward_options& options) {
    saved_.check(name_, options.input != nn::write::skip);
    check_gradient("dy", dy, output_shape_);
  }

  template <class T, std::size_t Rank>
  auto check_gradient(std::string_view role, const array_view<T, Rank>& gradient,
                      const std::vector<index_t>& shape) const {
    check_activations<activation>(name_, executor(), role, gradient);
    if (!std::equal(shape.begin(), shape.end(), gradient.shape(), gradient.shape() + Rank)) {
      fail(name_, role, " has shape ", shape_text(gradient), " but the latest forward needs ",
           list_text(shape));
    }
  }

  std::string name_;
  tracked_buffer<activation, Exec> output_;
  buffer<activation, Exec> input_gradient_;
  saved_forward<activation, Exec> saved_;
  std::vector<index_t> input_shape_;
  std::vector<index_t> output_shape_;
  index_t output_size_ = 0;
  index_t input_gradient_size_ = 0;
};

// Where a kernel puts a gradient. It is null for one that is skipped.
template <class T>
struct gradient_target {
  T* data;
  bool adds;

  static gradient_target of(T* data, nn::write mode) {
    return {mode == nn::write::skip ? nullptr : data, mode == nn::write::add};
  }

  LOWPREC_HOST_DEVICE gradient_target from(index_t offset) const { return {data + offset, adds}; }

  LOWPREC_HOST_DEVICE void put_one(index_t index, float value) const {
    if (data != nullptr) data[index] = T(adds ? float{data[index]} + value : value);
  }

  template <class Cursor, class Rounding = nearest_even>
  LOWPREC_LANEWISE void put(const Cursor& at, const typename Cursor::lanes& values,
                            const Rounding& rounding = {}) const {
    if (adds) {
      at.store(data, values + at.load(data));
    } else {
      at.store(data, values, rounding);
    }
  }
};

}  // namespace detail
}  // namespace lowprec
