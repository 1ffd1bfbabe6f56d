// Users may write their weights at any time. This makes a step start from what they wrote.
#pragma once

#include "lowprec/train/storage/weights.hpp"

namespace lowprec::detail {

// Brings overwritten weights back in sync, and returns them. One that is not finite would spoil its
// moments, so it is zero until `restore_non_finite`.
template <class Storage, class Cursor>
LOWPREC_LANEWISE auto resync(const Storage& storage, const Cursor& at) {
  auto weight = at.load(storage.weights);
  if constexpr (Storage::keeps_extra) storage.drop_stale(at);
  at.store(storage.weights, finite_or_zero(weight), exact{});
  return weight;
}

// A step does not hide a NaN.
template <class Storage, class Cursor, class Lane>
LOWPREC_LANEWISE void restore_non_finite(const Storage& storage, const Cursor& at,
                                         const Lane& before) {
  at.store(storage.weights, lane::select(lane::is_finite(before), at.load(storage.weights), before),
           exact{});
}

// One register's weights, with zero for any that is not finite.
template <class Storage, class Cursor>
LOWPREC_LANEWISE typename Cursor::lanes finite_weights(const Storage& storage, const Cursor& at) {
  if ((storage.mismatch(at) > Storage::max_in_sync).any()) [[unlikely]]
    return finite_or_zero(storage.master(at));
  return storage.master_unchecked(at);
}

// Runs `step`, which needs weights that are in sync, over one register.
template <class Storage, class Isa, class Step>
LOWPREC_LANEWISE void with_synced_weights(const Storage& storage, const cursor<Isa>& at,
                                          const Step& step) {
  if (!(storage.mismatch(at) > Storage::max_in_sync).any()) [[likely]]
    return step();
  const auto before = resync(storage, at);
  step();
  restore_non_finite(storage, at, before);
}

// The same over a block of registers. Overwritten weights are rare, and a test for them inside the
// step's own loops would cost it a tenth or more, so a short loop looks first.
template <class Storage, class Isa, int Length, class Step>
LOWPREC_LANEWISE void with_synced_weights(const Storage& storage,
                                          const register_block<Isa, Length>& part,
                                          const Step& step) {
  using isa = Isa;
  constexpr int registers = Length / isa::width;
  typename isa::u32 mismatch = 0U;
  const auto look = [&](int /*i*/, const cursor<isa>& at)
                        LOWPREC_INLINE { mismatch = lane::max(mismatch, storage.mismatch(at)); };
  if (registers % 4 == 0 && part.size == registers * isa::width) {
    for (int i = 0; i < registers; i += 4) {
      look(i, part.at(i, isa::width)), look(i, part.at(i + 1, isa::width));
      look(i, part.at(i + 2, isa::width)), look(i, part.at(i + 3, isa::width));
    }
  } else {
    part.each(look);
  }
  const bool is_out_of_sync = (mismatch > Storage::max_in_sync).any();

  typename isa::f32 before[registers];
  if constexpr (registers <= 4) {  // or GCC takes a GPU thread's few for uninitialised
    for (auto& each : before) each = 0.0F;
  }
  if (is_out_of_sync)
    part.each([&](int i, const cursor<isa>& at)
                  LOWPREC_INLINE { before[i] = resync(storage, at); });
  step();
  if (is_out_of_sync)
    part.each([&](int i, const cursor<isa>& at)
                  LOWPREC_INLINE { restore_non_finite(storage, at, before[i]); });
}

template <class Storage>
LOWPREC_HOST_DEVICE Storage storage_at(void* weights, void* extra) {
  return {static_cast<decltype(Storage::weights)>(weights),
          static_cast<typename Storage::extra_type*>(extra)};
}

// Moves exact values in from `source` or out to `target`. With neither, it drops all that `extra`
// knows beyond the weights.
template <class Storage>
struct weight_transfer_body {
  Storage storage;
  const float* source = nullptr;
  float* target = nullptr;

  template <class Team>
  LOWPREC_LANEWISE void operator()(const Team& team, index_t begin, index_t end) const {
    team.each(begin, end, [&](const typename Team::cursor& at) LOWPREC_INLINE {
      if (target != nullptr) return at.store(target, storage.master(at));
      storage.assign(at, source != nullptr ? at.load(source) : at.load(storage.weights));
    });
  }
};

template <class Storage, class Exec>
void transfer_weights(const Exec& exec, void* weights, void* extra, index_t count,
                      const float* source,
                      float* target) {  // NOLINT(readability-non-const-parameter)
  launch_ranges(exec, count,
                weight_transfer_body<Storage>{storage_at<Storage>(weights, extra), source, target});
}

}  // namespace lowprec::detail
