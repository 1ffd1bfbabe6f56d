// Attention on a CPU. This file erases the types and chooses the unit, and attention/ has the rest.
#pragma once

#include <cstddef>
#include <type_traits>

#include "lowprec/core/buffer.hpp"
#include "lowprec/cpu/attention/packing.hpp"
#include "lowprec/cpu/attention/schedule.hpp"
#include "lowprec/cpu/attention/softmax.hpp"
#include "lowprec/cpu/product/plan/planner.hpp"

namespace lowprec::detail::cpu::attention {

// For arrays of `T`, and a unit that multiplies `Element`.
template <class Isa, class T, class Element>
kernels kernels_with(const unit_kernels* products, bool drops) {
  using plain = softmax<Isa, Element, false>;
  using dropping = softmax<Isa, Element, true>;
  return {products,
          read_heads<Isa, T, Element>,
          write_heads<Isa, T>,
          interleave<Isa, Element>,
          transpose<Isa>,
          drops ? dropping::forward : plain::forward,
          drops ? dropping::backward : plain::backward};
}

// The unit may round the arrays' elements to `Operand`.
template <class Dispatch, class T, class Operand = T>
kernels select_kernels(bool drops) {
  constexpr allowed_units allowed = allowed_units::of<as_stored, Operand, Operand>();
  const unit& chosen = planner::of<Dispatch>(allowed).cheapest_float_unit(allowed);
  const unit_kernels* const products = &kernels_for<Dispatch, allowed>(chosen);
  kernels found{};
  visit_unit<Dispatch, packed_type::f32>(chosen, [&]<class Unit>(Unit /*unit*/) {
    found = kernels_with<typename Unit::isa, T, float>(products, drops);
  });
  if constexpr (allowed.bf16) {
    visit_unit<Dispatch, packed_type::bf16>(chosen, [&]<class Unit>(Unit /*unit*/) {
      found = kernels_with<typename Unit::pair_isa, T, bfloat16>(products, drops);
    });
  }
  return found;
}

template <class Dispatch, class Operand, class Exec, template <class> class Pass, class T>
void run(const Exec& exec, const Pass<T>& pass, buffer<std::byte, Exec>& workspace) {
  call work(pass, select_kernels<Dispatch, T, Operand>(pass.options.dropout > 0));
  work.statistics = head_array(pass.statistics);
  if constexpr (std::is_same_v<Pass<T>, attention_backward_pass<T>>) {
    work.is_backward = true, work.adds = pass.adds;
    work.y = head_array(pass.dy), work.dq = head_array(pass.dx.q);
    work.dk = head_array(pass.dx.k), work.dv = head_array(pass.dx.v);
  } else {
    work.y = head_array(pass.y);
  }
  run_tasks(thread_pool(exec), work, any_workspace(workspace));
}

}  // namespace lowprec::detail::cpu::attention
