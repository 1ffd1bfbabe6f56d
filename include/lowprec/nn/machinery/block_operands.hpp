// The operands of a layer's products under the recipes that have a scale for each block. A tensor
// meets two products, which sum over different axes, so it is quantised for each from its own
// values.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <utility>

#include "lowprec/nn/machinery/operands.hpp"
#include "lowprec/nn/noise.hpp"
#include "lowprec/number/hadamard.hpp"
#include "lowprec/ops/quantize/block_matrix.hpp"

namespace lowprec::detail {

template <class Matmul>
struct recipe_of;

// With a scale for each block, e4m3 has the range for gradients too.
template <>
struct recipe_of<mxfp8> {
  using format = mx_blocks<float8_e4m3fn>;
  static constexpr block_scaling scales = block_scaling::fitted;
  static constexpr bool has_square_weights = false;
  static constexpr bool rounds_gradients_stochastically = false;
  static constexpr bool rotates = false;  // the operands of the weights' gradient
};

// In squares, the forward and the backward pass see the same weights.
template <>
struct recipe_of<blockwise_fp8> : recipe_of<mxfp8> {
  using format = fp8_blocks;
  static constexpr bool has_square_weights = true;
};

template <>
struct recipe_of<nvfp4> {
  using format = nvfp4_blocks;
  static constexpr block_scaling scales = block_scaling::ocp;
  static constexpr bool has_square_weights = true;
  static constexpr bool rounds_gradients_stochastically = true;
  static constexpr bool rotates = true;
};

// An orthogonal transform of each 16 rows, which is an item. A short last band is only copied.
template <class T>
struct rotate_rows_kernel {
  static constexpr int band = 16;
  array_view<const T, 2> source;
  bfloat16* target;

  template <class Team>
  LOWPREC_LANEWISE void operator()(const Team& team, index_t item) const {
    const index_t columns = source.extent(1);
    const index_t first = item * band * columns;
    const T* const from = source.data() + first;
    if (const index_t rows = source.extent(0) - item * band; rows < band) {
      return team.each(0, rows * columns, [&](const typename Team::cursor& at) LOWPREC_INLINE {
        at.store(target + first, at.load(from));
      });
    }
    team.each(0, columns, [&](const typename Team::cursor& at) LOWPREC_INLINE {
      typename Team::lanes x[band];
      unroll<band>([&](int i) LOWPREC_INLINE {
        x[i] = at.load(from + i * columns) * (scrambling_sign(static_cast<unsigned>(i)) / 4);
      });
      hadamard_transform(x);
      unroll<band>([&](int i) LOWPREC_INLINE { at.store(target + first + i * columns, x[i]); });
    });
  }
};

// A tensor in blocks, valid until the next one. Any shape works, because fp4 is not packed.
template <class Recipe, class Exec>
class block_copy {
  using format = typename Recipe::format;

 public:
  block_copy(const Exec& exec, lifetime wanted)
      : values_(exec, wanted),
        scales_(exec, wanted),
        tensor_scale_(format::has_tensor_scale ? 1 : 0, exec),
        clamped_(1, exec) {}

  std::int64_t clamped() const { return fetch(clamped_.executor(), clamped_.data()); }

  // `source` is contiguous.
  template <class T, std::size_t Rank, class Rounding = nearest_even>
  auto of(const array_view<const T, Rank>& source, blocks direction,
          const Rounding& rounding = {}) {
    const auto values = values_.shaped(source.shape());
    const auto count_for = [&](blocks each) {
      return scale_grid<format::length>::of(source.shape(), each).scales();
    };
    // Both directions ask for the same room. Otherwise a stack would lend them one buffer in some
    // batches and two in others.
    const index_t room = direction == blocks::squares ? count_for(direction)
                                                      : larger(count_for(blocks::along_rows),
                                                               count_for(blocks::down_columns));
    const auto scales = view(scales_.shaped({room}).data(), count_for(direction));
    const auto copy = blocks_over<format>(values, scales, tensor_scale_.data(), direction);
    std::int64_t* const counter = nn::current_pass().is_recomputation ? nullptr : clamped_.data();
    quantize_to_blocks(values_.executor(), source.data(), copy, {Recipe::scales, counter},
                       rounding);
    return copy;
  }

 private:
  pass_buffer<typename format::element_type, Exec> values_;
  pass_buffer<typename format::scale, Exec> scales_;
  buffer<float, Exec> tensor_scale_;
  buffer<std::int64_t, Exec> clamped_;
};

template <block_recipe Matmul, class P, std::size_t Rank, class Exec>
class matmul_operands<Matmul, P, Rank, Exec> {
  using recipe = recipe_of<Matmul>;
  using copy = block_copy<recipe, Exec>;
  using activations = array_view<const typename P::activation, Rank>;

 public:
  static constexpr bool copies_input = true;
  array_view<const typename P::weight, Rank> weights;

  matmul_operands(const operand_settings& settings, const Exec& exec)
      : kept_(exec, lifetime::step),
        left_(exec, lifetime::block),
        right_(exec, lifetime::weights),
        rotated_(exec, lifetime::block),
        noise_(settings.layer, {.seed = settings.seed}, exec) {}

  auto for_forward(const activations& x, const auto& w, phase /*now*/) {
    weights = w;
    input_ = kept_.of(rotated(x), blocks::down_columns);
    return std::pair{left_.of(x, blocks::along_rows), weights_in(blocks::along_rows)};
  }
  void begin_backward(const activations& /*dy*/, phase /*now*/) {
    if constexpr (recipe::rounds_gradients_stochastically) noise_.advance();
  }
  auto for_weight_gradient(const activations& dy, const activations& /*x*/) {
    return std::pair(left_.of(rotated(dy), blocks::down_columns, rounding_of(dy, 0)), input_);
  }
  auto for_input_gradient(const activations& dy) {
    return std::pair{left_.of(dy, blocks::along_rows, rounding_of(dy, dy.size())),
                     weights_in(blocks::down_columns)};
  }

  std::int64_t clamped() const { return kept_.clamped() + left_.clamped() + right_.clamped(); }
  LOWPREC_DETAIL_SETUP void list_state(state_list& state, const std::string& /*name*/) {
    if constexpr (recipe::rounds_gradients_stochastically) noise_.list_state(state);
  }
  LOWPREC_DETAIL_SETUP void share(auto& optimizer, const std::string& /*name*/) {
    if constexpr (recipe::rounds_gradients_stochastically) noise_.add_to(optimizer);
  }

 private:
  auto weights_in(blocks direction) {
    return right_.of(weights, recipe::has_square_weights ? blocks::squares : direction);
  }

  // A convolution pairs each pixel with several others, so no transform of pixels would cancel.
  auto rotated(const activations& x) {
    if constexpr (recipe::rotates && Rank == 2) {
      using kernel = rotate_rows_kernel<typename P::activation>;
      const auto result = rotated_.shaped(x.shape());
      launch(rotated_.executor(), ceil_div(x.extent(0), kernel::band), kernel::band * x.extent(1),
             kernel{x, result.data()});
      return array_view<const bfloat16, 2>(result);
    } else {
      return x;
    }
  }

  auto rounding_of([[maybe_unused]] const activations& dy, [[maybe_unused]] index_t first) const {
    if constexpr (recipe::rounds_gradients_stochastically) {
      return noise_.counters(2 * dy.size(), first);
    } else {
      return nearest_even{};
    }
  }

  copy kept_;
  copy left_;
  copy right_;
  pass_buffer<bfloat16, Exec> rotated_;
  nn::noise<Exec> noise_;
  decltype(std::declval<copy&>().of(activations{}, {})) input_;
};

}  // namespace lowprec::detail
