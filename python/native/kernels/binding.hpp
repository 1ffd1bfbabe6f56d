// What the kernels' bindings share. Python allocates every tensor, and has checked that a kernel
// suits the call.
#pragma once

#include <cstddef>
#include <mutex>

#include "dlpack_views.hpp"
#include "released_gil.hpp"
#include "torch_threads.hpp"

namespace lowprec::python {

enum class matmul { as_stored, block_int16, block_int8 };
enum class pass_kind { training, evaluation, recomputation };

// A `product_guard` that Python's threads may share.
struct shared_guard {
  std::mutex mutex;
  product_guard guard;
  guard_choice latest = guard_choice::none;  // of a training forward

  // `f(guard, options)` returns the forward's choice.
  void forward(pass_kind kind, const auto& f) {
    const std::lock_guard lock(mutex);
    guard_options options{.is_evaluation = kind == pass_kind::evaluation};
    if (kind == pass_kind::recomputation) options.recomputation_of = latest;
    const guard_choice choice = f(guard, options);
    if (kind == pass_kind::training) latest = choice;
  }

  void backward(const auto& f) {
    const std::lock_guard lock(mutex);
    f(guard);
  }
};

inline buffer<std::byte, torch_threads>& workspace() {
  thread_local buffer<std::byte, torch_threads> own;
  return own;
}

// f(T{}), for the array's element type.
void with_type_of(const array& given, const auto& f) {
  holds<float>(given) ? f(float{}) : f(bfloat16{});
}

// f(Matmul{})
void with_matmul(matmul chosen, const auto& f) {
  if (chosen == matmul::as_stored) return f(as_stored{});
  chosen == matmul::block_int16 ? f(block_int16{}) : f(block_int8{});
}

// A contiguous view for those who read only its shape.
template <class T, std::size_t Rank>
array_view<T, Rank> of_shape(const index_t (&shape)[Rank]) {
  static std::remove_const_t<T> unread;
  return {&unread, shape};
}

inline bool takes_integers(const product_plan& plan) {
  return plan.unit != nullptr && plan.unit->is_integer();
}

// The same seed must give the same noise in a backward.
inline stochastic noise_of(std::uint64_t seed) { return {.seed = seed, .step = 0}; }

// Binds a kernel, which runs without the GIL. Any of its arrays may be `None`.
template <class... Arguments>
void def_kernel(nb::module_& module, const char* name, void (*kernel)(Arguments...)) {
  module.def(name, kernel, nb::call_guard<released_gil>(),
             (static_cast<void>(sizeof(Arguments)), nb::arg().none())...);
}

void bind_linear(nb::module_& module);
void bind_convolution(nb::module_& module);
void bind_attention(nb::module_& module);
void bind_loss(nb::module_& module);
void bind_pointwise(nb::module_& module);

}  // namespace lowprec::python
