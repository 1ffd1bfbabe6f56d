// Chooses the fused attention's tiles by the heads' width, and launches its kernels.
#pragma once

#include <concepts>
#include <utility>

#include "lowprec/cuda/attention/backward.cuh"
#include "lowprec/cuda/attention/forward.cuh"
#include "lowprec/cuda/attention/staging.cuh"

namespace lowprec::detail::cuda::attention {

// Of the tilings that keep all their sums in registers, these are the fastest on an H100.
template <int Width>
struct tilings;

// clang-format off
//                               width, warp's rows, warps down, step, parts, resident, keeps own
template <> struct tilings<64> {
  using forward        = tiling< 64, 16, 4, 64, 1, 4, false>;
  using query_gradient = tiling< 64, 16, 4, 64, 1, 2, true>;
  using key_gradient   = tiling< 64, 16, 4, 64, 1, 2, true>;
};
template <> struct tilings<128> {
  using forward        = tiling<128, 16, 4, 64, 1, 2, true>;
  using query_gradient = tiling<128, 16, 4, 32, 1, 2, false>;
  using key_gradient   = tiling<128, 16, 4, 32, 1, 2, false>;
};
template <> struct tilings<256> {
  using forward        = tiling<256, 16, 4, 32, 1, 2, false>;
  using query_gradient = tiling<256, 16, 4, 32, 2, 1, false>;
  using key_gradient   = tiling<256, 16, 4, 32, 2, 1, false>;
};
// clang-format on

// Launches a block for each tile of the rows of `owned`.
template <class Kernel, class T, class... Arguments>
void launch_over(context& on, const array_view<T, 4>& owned, bool last_is_longest,
                 const Arguments&... arguments) {
  const block_grid grid{static_cast<int>(owned.extent(0)), static_cast<int>(owned.extent(2)),
                        static_cast<int>(owned.extent(1)),
                        static_cast<int>(ceil_div(owned.extent(1), Kernel::rows)), last_is_longest};
  if (grid.blocks() == 0) return;
  on.launch(grid.blocks(), Kernel::max_threads, Kernel::layout::bytes,
            Kernel{{}, grid, arguments...});
}

// Many blocks read each key, so keys are rotated once beforehand. A query is rotated by the one
// block that owns it, provided that half a head is whole chunks.
template <class T>
problem<T> staged_problem(const attention_inputs<T>& in, staging_area& area) {
  head_rotations in_kernel = head_rotations::of_queries(in);
  head_rotations beforehand;
  if (in_kernel.half % chunk_elements != 0 || !is_in_chunks(in.x.q))
    std::swap(in_kernel, beforehand);
  return {{area.in_chunks(in.x.q, beforehand), area.in_chunks(in.x.k, head_rotations::of_keys(in)),
           area.in_chunks(in.x.v)},
          attention_mask(in),
          in_kernel,
          static_cast<int>(in.group_heads()),
          in.scale(),
          in.options.dropout,
          in.options.noise};
}

// Calls `stage(area)` to learn how much it takes, and again if it takes any of the workspace.
template <class Workspace, class Stage>
void stage_in(context& on, Workspace& workspace, const Stage& stage) {
  staging_area counted(on, nullptr);
  stage(counted);
  if (counted.bytes() == 0) return;
  staging_area area(on, workspace.shaped({counted.bytes()}).data());
  stage(area);
}

template <class Tilings, class T, class Workspace>
bool run(context& on, const attention_forward_pass<T>& pass, Workspace& workspace) {
  using kernel = forward_kernel<T, typename Tilings::forward>;
  if (kernel::layout::bytes > on.max_shared_bytes()) return false;
  problem<T> p;
  stage_in(on, workspace, [&](staging_area& area) { p = staged_problem(pass, area); });
  launch_over<kernel>(on, pass.y, true, p, head_target<T>{pass.y}, pass.statistics);
  return true;
}

template <class Tilings, class T, class Workspace>
bool run(context& on, const attention_backward_pass<T>& pass, Workspace& workspace) {
  using of_queries = query_gradient_kernel<T, typename Tilings::query_gradient>;
  using of_keys = key_gradient_kernel<T, typename Tilings::key_gradient>;
  if (larger(of_queries::layout::bytes, of_keys::layout::bytes) > on.max_shared_bytes())
    return false;

  // Where few key heads would leave the device idle, each query head gets blocks of its own, and
  // their sums are added afterwards, in order.
  const index_t key_blocks =
      pass.sequences() * pass.key_heads() * ceil_div(pass.keys(), of_keys::rows);
  const bool splits =
      pass.group_heads() > 1 && key_blocks < on.multiprocessors() * of_keys::min_resident_blocks;

  problem<T> p;
  array_view<const T, 4> y;
  array_view<const T, 4> dy;
  query_summary* summaries = nullptr;
  array_view<T, 4> rotated_queries;
  array_view<float, 4> partial_dk;
  array_view<float, 4> partial_dv;
  stage_in(on, workspace, [&](staging_area& area) {
    p = staged_problem(pass, area);
    y = area.in_chunks(pass.y);
    dy = area.in_chunks(pass.dy);
    summaries = area.take<query_summary>(pass.sequences() * pass.heads() * pass.queries());
    if (p.of_queries.table != nullptr) rotated_queries = area.like(pass.x.q);
    if (!splits) return;
    partial_dk = area.take_heads<float>(pass.sequences(), pass.keys(), pass.heads(), pass.width());
    partial_dv =
        area.take_heads<float>(pass.sequences(), pass.keys(), pass.heads(), pass.value_width());
  });

  const head_target<T> dq{pass.dx.q, head_rotations::of_queries(pass).reversed(), pass.adds};
  const head_target<T> dk{pass.dx.k, head_rotations::of_keys(pass).reversed(), pass.adds};
  const head_target<T> dv{pass.dx.v, {}, pass.adds};
  launch_over<of_queries>(on, dq.array, true, p, y, pass.statistics, dy, dq, summaries,
                          rotated_queries);
  if (p.of_queries.table != nullptr) p.x.q = rotated_queries;
  if (splits) {
    launch_over<of_keys>(on, partial_dk, false, p, 1, dy, summaries,
                         head_target<T>{.partial = partial_dk},
                         head_target<T>{.partial = partial_dv});
    copy_heads<float>(on, partial_dk, dk);
    copy_heads<float>(on, partial_dv, dv);
  } else {
    launch_over<of_keys>(on, dk.array, false, p, p.group_heads, dy, summaries, dk, dv);
  }
  return true;
}

// Says whether it took the pass. The tensor cores have no floats, and the largest score is found
// before scaling, which needs a positive scale.
template <template <class> class Pass, class T, class Workspace>
bool try_fused(context& on, const Pass<T>& pass, Workspace& workspace) {
  if constexpr (std::same_as<T, half> || std::same_as<T, bfloat16>) {
    constexpr index_t most = index_t{1} << 22;  // so that the kernels count in 32 bits
    const index_t width = larger(pass.width(), pass.value_width());
    if (!(pass.scale() > 0) || larger(pass.queries(), pass.keys()) > most ||
        pass.sequences() * pass.heads() > most) {
      return false;
    }
    if (width <= 64) return run<tilings<64>>(on, pass, workspace);
    if (width <= 128) return run<tilings<128>>(on, pass, workspace);
    if (width <= 256) return run<tilings<256>>(on, pass, workspace);
  }
  return false;
}

}  // namespace lowprec::detail::cuda::attention
