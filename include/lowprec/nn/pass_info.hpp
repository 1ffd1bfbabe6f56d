// All that a layer may know of its pass, beyond its arguments.
#pragma once

#include "lowprec/core/pass_memory.hpp"
#include "lowprec/train/ranks/own_rank.hpp"

namespace lowprec::nn {

struct pass_info {
  /// A `stack` is running this forward again for its backward. It must give the same bits as the
  /// first time, and count nothing.
  bool is_recomputation;
  /// That of the optimizer which `distribute` was given, for as long as that lives. Otherwise 0.
  index_t rank;
};

/// Of the forward or the backward that this thread is in.
inline pass_info current_pass() { return {detail::is_recomputing, detail::rank_claim::own_rank()}; }

}  // namespace lowprec::nn
