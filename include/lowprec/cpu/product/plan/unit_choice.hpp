// The part of the planner that finds a CPU's cheapest unit.
#pragma once

#include "lowprec/cpu/product/plan/problem.hpp"

namespace lowprec::detail::cpu {

class unit_choice {
 public:
  explicit unit_choice(const cpu_table& table) : table_(table) {}

  // Null if the CPU has none.
  const unit* int8_unit() const {
    return cheapest_of([](const unit& each) { return each.element == packed_type::int8; });
  }

  // The unit that a packed product of floats would take, whatever its size.
  const unit& cheapest_float_unit(allowed_units allowed) const {
    return *cheapest_of(
        [&](const unit& each) { return allowed.has(each.element) && !each.is_integer(); });
  }

 protected:
  // Only the units that read A where it lies can skip its gaps.
  float cost_of(const unit& each, float density) const {
    return each.cost.on(table_.maker) *
           (each.is_matrix() || each.element == packed_type::int8 ? 1 : density);
  }

  template <class Suits>
  const unit* cheapest_of(const Suits& suits, float density = 1) const {
    const unit* best = nullptr;
    for (const unit* each : table_.units) {
      if (each == nullptr) break;
      if (suits(*each) && (best == nullptr || cost_of(*each, density) < cost_of(*best, density)))
        best = each;
    }
    return best;
  }

  const cpu_table& table_;
};

}  // namespace lowprec::detail::cpu
