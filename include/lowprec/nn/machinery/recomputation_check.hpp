// Makes sure that a recomputed block gives the bits that it gave the first time. Otherwise its
// gradients would be those of another function.
#pragma once

#include <cstddef>

#include "lowprec/core/buffer.hpp"
#include "lowprec/ops/fill.hpp"
#include "lowprec/ops/launch.hpp"

namespace lowprec::detail {

template <class T>
struct compare_outputs_body {
  const T* first;
  const T* again;
  const T* branch;  // still to be added to `again`, or null
  float* found;

  template <class Team>
  LOWPREC_LANEWISE void operator()(const Team& team, index_t begin, index_t end) const {
    typename Team::lanes differs = 0.0F;
    team.each(begin, end, [&](const typename Team::cursor& at) LOWPREC_INLINE {
      using stored = lane_array<typename Team::isa, T>;
      auto value = at.load(again);
      if (branch != nullptr) value = stored::rounded(value + at.load(branch)).widened();
      // The sign of a sum of NaNs depends on the order that the compiler gives its terms.
      const auto before = at.load(first);
      const auto is_same = lane::to_bits(before) == lane::to_bits(value) ||
                           (lane::is_nan(before) && lane::is_nan(value));
      differs = lane::select(is_same, differs, typename Team::lanes(1.0F));
    });
    const float verdict = team_max(team, differs);
    if (team.leads() && verdict > 0) team.raise_to(found, verdict);
  }
};

template <class T>
struct spoil_body {
  const float* found;
  T* gradient;

  template <class Team>
  LOWPREC_LANEWISE void operator()(const Team& team, index_t begin, index_t end) const {
    if (*found == 0) return;
    team.each(begin, end, [&](const typename Team::cursor& at) LOWPREC_INLINE {
      at.store(gradient, typename Team::lanes(lane::from_bits(0x7fc00000U)));
    });
  }
};

template <class T, class Exec>
class recomputation_check {
 public:
  explicit recomputation_check(const Exec& exec) : found_(0, exec) {}

  // On a GPU only the first backward may wait for the verdict. In later ones, a block that differs
  // gets NaN for the gradient `dy` of its output, and so the step is skipped.
  void compare(std::size_t block, const T* again, const T* branch, const array_view<T, 1>& first,
               const array_view<T, 1>& dy) {
    const Exec& exec = found_.executor();
    float* const found = found_.shaped({1}).data();
    fill(exec, view(found, 1), 0);
    launch_ranges(exec, first.size(), compare_outputs_body<T>{first.data(), again, branch, found});
    if (backend<Exec>::is_host_memory || !has_passed_) {
      if (fetch(exec, found) == 0) return;
      fail("stack", "block ", block,
           " gave another output when it was recomputed, so its gradients ",
           "would be wrong; draw its noise from an nn::noise, or see nn::current_pass()");
    }
    if constexpr (!backend<Exec>::is_host_memory)
      launch_ranges(exec, dy.size(), spoil_body<T>{found, dy.data()});
  }

  void note_backward() { has_passed_ = true; }

 private:
  buffer<float, Exec> found_;
  bool has_passed_ = false;
};

}  // namespace lowprec::detail
