// The mean of each sequence in a padded batch, as a sentence encoder takes it.
#pragma once

#include <cstdint>
#include <type_traits>

#include "lowprec/ops/launch.hpp"
#include "lowprec/ops/machinery/dense_arguments.hpp"

namespace lowprec {
namespace detail {

// An item is a sequence. Padding is never read, because it may hold NaN.
template <bool IsBackward, class Source, class Target>
struct mean_pool_kernel {
  const Source* source;
  const std::uint8_t* mask;  // or null
  index_t length;
  index_t width;
  gradient_target<Target> target;

  template <class Team>
  LOWPREC_LANEWISE void operator()(const Team& team, index_t sequence) const {
    const index_t first = sequence * length;
    index_t real_rows = 0;
    for (index_t row = first; row < first + length; ++row) real_rows += is_real(row) ? 1 : 0;
    const auto count = static_cast<float>(larger(real_rows, 1));
    // A block of columns goes down the rows together, so that memory is read in long runs.
    each_register_block<1>(team, 0, width, [&]<class Block>(const Block& block) LOWPREC_INLINE {
      using lanes = typename Team::lanes;
      lanes held[Block::registers];  // the sums, or each row's share of the gradient
      for (lanes& each : held) each = 0.0F;
      if constexpr (IsBackward) {
        block.each([&](int i, const auto& at)
                       LOWPREC_INLINE { held[i] = at.load(source + sequence * width) / count; });
      }
      for (index_t row = first; row < first + length; ++row) {
        const bool counts = is_real(row);
        block.each([&](int i, const auto& at) LOWPREC_INLINE {
          if constexpr (IsBackward) {
            at.prefetch(target.data, (row + 2) * width);
            target.from(row * width).put(at, counts ? held[i] : lanes(0.0F));
          } else if (counts) {
            at.prefetch(source, (row + 2) * width);
            held[i] = held[i] + at.load(source + row * width);
          }
        });
      }
      if constexpr (!IsBackward) {
        block.each([&](int i, const auto& at) LOWPREC_INLINE {
          at.store(target.data + sequence * width, held[i] / count);
        });
      }
    });
  }

  LOWPREC_HOST_DEVICE bool is_real(index_t row) const { return mask == nullptr || mask[row] != 0; }
};

}  // namespace detail

/// `x` is {sequences, length, width}, and `y`, of any type, is {sequences, width}. `mask` is
/// {sequences, length} with 0 for padding, or `{}`. A sequence that is all padding gives zeros.
template <class Exec, class X, class Y>
void mean_pool(const Exec& exec, const array_view<X, 3>& x,
               const array_view<const std::uint8_t, 2>& mask, const array_view<Y, 2>& y) {
  detail::check_element_types<Y, X>();
  const auto [sequences, length, width] = x.shape();
  detail::dense_arguments call("mean_pool", exec);
  call.reads("x", x);
  if (detail::is_given(mask)) call.reads("the mask", mask, {sequences, length});
  call.writes("y", y, {sequences, width});
  launch(exec, sequences, length * width,
         detail::mean_pool_kernel<false, std::remove_const_t<X>, Y>{
             x.data(), mask.data(), length, width, {y.data(), false}});
}

/// `dx` is a view or a `gradient_view`, of any type. The gradient of padding is zero.
template <class Exec, class Dy, class Dx = gradient_view<float, 3>>
void mean_pool_backward(const Exec& exec, const array_view<Dy, 2>& dy,
                        const array_view<const std::uint8_t, 2>& mask, const Dx& dx) {
  using T = typename Dx::element_type;
  detail::check_element_types<T, Dy>();
  const gradient_view output(dx);
  if (output.is_skipped()) return;
  const auto [sequences, length, width] = output.values.shape();
  detail::dense_arguments call("mean_pool_backward", exec);
  call.reads("dy", dy, {sequences, width});
  if (detail::is_given(mask)) call.reads("the mask", mask, {sequences, length});
  call.writes("dx", output, {sequences, length, width});
  launch(exec, sequences, length * width,
         detail::mean_pool_kernel<true, std::remove_const_t<Dy>, T>{dy.data(), mask.data(), length,
                                                                    width, output.target()});
}

}  // namespace lowprec
