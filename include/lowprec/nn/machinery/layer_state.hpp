// The checks of a layer's arguments, and the memory that it owns.
#pragma once

#include <algorithm>
#include <concepts>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "lowprec/core/buffer.hpp"
#include "lowprec/nn/backward_options.hpp"
#include "lowprec/nn/machinery/saved_forward.hpp"
#include "lowprec/ops/machinery/checks.hpp"

namespace lowprec::detail {

// It and its callers return `auto`, so that the compiler reports a wrong type with this message
// first.
template <class Activation, class Exec, class T, std::size_t Rank>
auto check_activations(std::string_view layer, const Exec& exec, std::string_view role,
                       const array_view<T, Rank>& array) {
  static_assert(std::same_as<const T, const Activation>,
                "lowprec: a layer takes arrays of its policy's activation type");
  check_contiguous(layer, role, array);
  check_reach(layer, exec, role, array);
}

inline index_t positive(std::string_view owner, std::string_view setting, index_t value) {
  check_at_least(owner, setting, value, 1);
  return value;
}

template <class View>
void check_sequences(std::string_view layer, const View& x, index_t length) {
  if (x.extent(0) % positive(layer, "the length", length) != 0)
    fail(layer, "x ", shape_text(x), " must have whole sequences of ", length, " rows");
}

// A layer's memory and its checks. They depend on no rank, and are defined outside the class so
// that lowprec::kernels can hold them.
template <class T, class Exec>
class layer_state {
 public:
  layer_state(std::string layer, bool lends_output, const Exec& exec);
  layer_state(layer_state&& other) noexcept;
  layer_state& operator=(layer_state&& other) noexcept;
  ~layer_state();

  // Returns the memory for an output of `size` elements.
  T* begin_forward(const placement& x, std::span<const index_t> shape, index_t size, phase now);
  void check_backward(const placement& dy, const nn::backward_options& options);
  void check_dx(const placement& dx, const placement& dy) const;
  // The layer's own memory for the input's gradient.
  T* own_dx(const placement& dy, nn::write mode);

  std::string name;
  pass_buffer<T, Exec> output;
  pass_buffer<T, Exec> input_gradient;
  buffer<std::byte, Exec> workspace;
  saved_forward<T, Exec> saved;
  std::vector<index_t> input_shape;
  std::vector<index_t> output_shape;
  index_t input_size = 0;
  bool has_input_gradient = false;

 private:
  // The predicate keeps this a loop, where a call of memcmp would take longer.
  static bool is_same(std::span<const index_t> a, std::span<const index_t> b) {
    return std::equal(a.begin(), a.end(), b.begin(), b.end(), std::equal_to<>{});
  }
  void check_gradient(std::string_view role, const placement& gradient,
                      const std::vector<index_t>& shape) const;
};

template <class T, class Exec>
layer_state<T, Exec>::layer_state(std::string layer, bool lends_output, const Exec& exec)
    : name(std::move(layer)),
      output(exec, lends_output ? lifetime::unless_saved : lifetime::step),
      input_gradient(exec),
      workspace(0, exec),
      saved(exec) {}

template <class T, class Exec>
layer_state<T, Exec>::layer_state(layer_state&& other) noexcept = default;
template <class T, class Exec>
layer_state<T, Exec>& layer_state<T, Exec>::operator=(layer_state&& other) noexcept = default;
template <class T, class Exec>
layer_state<T, Exec>::~layer_state() = default;

template <class T, class Exec>
T* layer_state<T, Exec>::begin_forward(const placement& x, std::span<const index_t> shape,
                                       index_t size, phase now) {
  detail::check_apart(name, "x", x, "the layer's own output", output.own());
  saved.begin(now);
  T* const y = output.shaped({size}).data();
  if (!is_same(input_shape, x.shape)) input_shape.assign(x.shape.begin(), x.shape.end());
  if (!is_same(output_shape, shape)) output_shape.assign(shape.begin(), shape.end());
  input_size = 1;
  for (const index_t length : input_shape) input_size *= length;
  has_input_gradient = false;
  return y;
}

template <class T, class Exec>
void layer_state<T, Exec>::check_backward(const placement& dy,
                                          const nn::backward_options& options) {
  saved.check(name, options.input != nn::write::skip);
  check_gradient("dy", dy, output_shape);
}

template <class T, class Exec>
void layer_state<T, Exec>::check_dx(const placement& dx, const placement& dy) const {
  check_gradient("dx", dx, input_shape);
  detail::check_apart(name, "dx", dx, "dy", dy);
}

template <class T, class Exec>
T* layer_state<T, Exec>::own_dx(const placement& dy, nn::write mode) {
  if (mode == nn::write::add && shared_arena<Exec> != nullptr)
    fail(name,
         "inside a stack, write::add needs an array to add to; call backward(dy, dx, options)");
  // This comes first, because that memory moves when it grows.
  detail::check_apart(name, "dx", input_gradient.own(), "dy", dy);
  return input_gradient.shaped({input_size}).data();
}

template <class T, class Exec>
void layer_state<T, Exec>::check_gradient(std::string_view role, const placement& gradient,
                                          const std::vector<index_t>& shape) const {
  if (!is_same(shape, gradient.shape))
    fail(name, role, " has shape ", list_text(gradient.shape), " but the latest forward needs ",
         list_text(shape));
}

}  // namespace lowprec::detail
