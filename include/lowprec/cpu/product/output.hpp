// The store: takes blocks of fp32 sums through the epilogue and the rounding to their places.
#pragma once

#include "lowprec/cpu/product/unit_kernels.hpp"
#include "lowprec/ops/epilogue.hpp"
#include "lowprec/ops/quantize/scaled.hpp"

namespace lowprec::detail::cpu {

// One range of columns in several rows.
struct store_job {
  const float* sums;
  index_t sums_stride;
  index_t rows;
  const index_t* offsets;
  const index_t* numbers;
  index_t step;
  run part;
};

template <class Isa, class Out, class Stage>
void store_run(void* output, const void* erased_stage, const store_job& shared_job) {
  Isa::run([&]() LOWPREC_INLINE {
    const store_job job = shared_job;
    const local_copy<Stage> stage = *static_cast<const Stage*>(erased_stage);
    const auto rounding = prepare(stage.rounding);
    const index_t whole = job.step == 1 ? job.part.length / Isa::width * Isa::width : 0;

    for (index_t row = 0; row < job.rows; ++row) {
      Out* target = static_cast<Out*>(output) + (job.offsets[row] + job.part.offset);
      const float* sums = job.sums + row * job.sums_stride;
      const index_t number = job.numbers[row];
      const auto finish = [&](index_t i, index_t step, int count) LOWPREC_INLINE {
        const output_site<Isa, Out> site(target + i * step, step, number, job.part.column + i,
                                         count);
        stage.finish(load_lanes<Isa>(sums + i, count), site, rounding);
      };
      for (index_t i = 0; i < whole; i += Isa::width) finish(i, 1, Isa::width);
      for (index_t i = whole; i < job.part.length; i += Isa::width) {
        finish(i, job.step, static_cast<int>(smaller(Isa::width, job.part.length - i)));
      }
    }
  });
}

using store_function = void (*)(void*, const void*, const store_job&);

template <class Dispatch, class Out, class Stage>
store_function store_kernel(const unit& chosen) {
  store_function found = nullptr;
  const auto take = [&]<class Isa>(Isa /*isa*/) { found = store_run<Isa, Out, Stage>; };
  // A bf16 unit also rounds to bfloat16 in hardware.
  if constexpr (std::same_as<Out, bfloat16> &&
                std::same_as<decltype(Stage::rounding), nearest_even>)
    visit_unit<Dispatch, packed_type::bf16>(
        chosen, [&]<class Unit>(Unit) { take(typename Unit::pair_isa{}); });
  if (found == nullptr) Dispatch::visit(take);
  return found;
}

// If neither the epilogue nor the rounding reads an element's position, C may be written as C^T.
template <class Stage>
inline constexpr bool ignores_position = std::same_as<decltype(Stage::epilogue), axpby> &&
                                         !std::same_as<decltype(Stage::rounding), stochastic>;

// An epilogue as `alpha * sum + bias`, if it is no more than that.
struct scale_and_bias {
  bool applies = false;
  float alpha = 1;
  const void* bias = nullptr;
  void (*widen)(const void* bias, range columns, float* target) = nullptr;
  stored_type type = stored_type::f32;  // of C

  // For the kernels' own stores. Fills whole registers of `room` and returns it, unless the sums
  // are stored as they are.
  const float* widened(range columns, index_t width, float* room) const {
    if (bias == nullptr && alpha == 1) return nullptr;
    std::fill_n(room, round_up(columns.size(), width), -0.0F);  // which changes no sum
    if (bias != nullptr) widen(bias, columns, room);
    return room;
  }

  template <class Out, class Epilogue, class Rounding, class Overflow>
  static scale_and_bias for_output(const output_stage<Epilogue, Rounding, Overflow>& stage) {
    constexpr bool is_stored_type =
        std::same_as<Out, float> || std::same_as<Out, bfloat16> || std::same_as<Out, half>;
    if constexpr (is_stored_type && std::same_as<Rounding, nearest_even> &&
                  std::same_as<Overflow, no_saturate>) {
      scale_and_bias found = of(stage.epilogue);
      found.type = stored_type_of<Out>;
      return found;
    } else {
      return {};
    }
  }

 private:
  static scale_and_bias of(const auto& /*epilogue*/) { return {}; }
  static scale_and_bias of(const axpby& plain) {
    const auto factors = float_factors::of(plain);
    return {is_zero(factors.beta), factors.alpha};
  }
  template <template <class> class Bias, class T>
  requires std::same_as<Bias<T>, lowprec::bias<T>> || std::same_as<Bias<T>, optional_bias<T>>
  static scale_and_bias of(const Bias<T>& added) {
    if (added.values.size() == 0) return of(axpby{});
    return {true, 1, &added.values, [](const void* values, range columns, float* target) {
              for (index_t i = columns.begin; i < columns.end; ++i)
                *target++ = (*static_cast<const array_view<const T, 1>*>(values))(i);
            }};
  }
  // One scale for all of B, as NVFP4's weights have.
  template <class Then>
  static scale_and_bias of(const chain<rescale, Then>& both) {
    scale_and_bias rest = of(both.second);
    if (both.first.rows.first != nullptr || both.first.columns.stride != 0 || rest.alpha != 1)
      return {};
    rest.alpha = both.first.columns.of(0);
    return rest;
  }
};

// C and its epilogue, without their types.
struct output {
  void* data;
  index_t stored_size;
  const void* stage;
  store_function (*store_for)(const unit&);
  scale_and_bias direct{};

  // `bind` sets these, once there is a plan.
  const layout* shape = nullptr;
  bool transposed = false;  // the product was computed as its transpose
  store_function store_typed = nullptr;

  template <class Dispatch, class Out, class Stage>
  static output of(Out* elements, const Stage& stage) {
    return {elements, sizeof(Out), &stage, store_kernel<Dispatch, Out, Stage>,
            scale_and_bias::for_output<Out>(stage)};
  }

  void bind(const unit_kernels& kernels, const layout& matrix, bool transposes_sums) {
    shape = &matrix;
    transposed = transposes_sums;
    store_typed = store_for(*kernels.spec);
    if (!kernels.stores(direct.type) || transposed || !matrix.has_contiguous_rows()) direct = {};
  }

  const float* widen_bias(index_t group, range columns, index_t width, float* room) const {
    const index_t first = group * shape->per_group.columns + columns.begin;
    return direct.widened({first, first + columns.size()}, width, room);
  }

  void list_rows(index_t group, range rows, index_t column, const float* bias,
                 direct_rows& target) const {
    target.alpha = direct.alpha;
    target.bias = bias;
    target.type = direct.type;
    std::byte* const origin =
        static_cast<std::byte*>(data) + (group * shape->per_group.offset + column) * stored_size;
    shape->for_each_piece(rows, a_panel_rows, [&](const band& owner, range piece) {
      owner.for_each_row(
          piece, [origin, size = stored_size, first = target.rows + (piece.begin - rows.begin)](
                     index_t i, index_t offset, index_t /*number*/) {
            first[i] = origin + offset * size;
          });
    });
  }

  void prefetch(index_t group, range rows, range columns, index_t sums, prefetcher& ahead) const {
    if (!transposed) ahead.start(data, stored_size, shape->locate(group, rows, columns), sums);
  }

  // `rows` and `columns` are those of the product as it was computed.
  void store(index_t group, range rows, range columns, const float* sums, index_t stride) const {
    if (!transposed) return store_block(group, rows, columns, sums, stride);

    constexpr index_t side = 32;
    float tile[side * side];
    for (index_t row = rows.begin; row < rows.end; row += side) {
      for (index_t column = columns.begin; column < columns.end; column += side) {
        const range some_rows = rows.piece(row, side);
        const range some_columns = columns.piece(column, side);
        const float* square = sums + (row - rows.begin) * stride + (column - columns.begin);
        for (index_t j = 0; j < some_columns.size(); ++j) {
          for (index_t i = 0; i < some_rows.size(); ++i)
            tile[j * side + i] = square[i * stride + j];
        }
        // NOLINTNEXTLINE(readability-suspicious-call-argument): the exchange is the point
        store_block(group, some_columns, some_rows, tile, side);
      }
    }
  }

 private:
  void store_block(index_t group, range rows, range columns, const float* sums,
                   index_t stride) const {
    const layout::group_shift& shift = shape->per_group;
    shape->for_each_piece(rows, a_panel_rows, [&](const band& owner, range piece) {
      index_t offsets[a_panel_rows];
      index_t numbers[a_panel_rows];
      owner.for_each_row(
          piece, [&, first = group * shift.rows](index_t i, index_t offset, index_t number) {
            offsets[i] = offset;
            numbers[i] = first + number;
          });
      shape->for_each_run(owner, columns, [&](run part) {
        const float* first =
            sums + (piece.begin - rows.begin) * stride + (part.column - columns.begin);
        part.offset += group * shift.offset;
        part.column += group * shift.columns;
        store_typed(data, stage,
                    {first, stride, piece.size(), offsets, numbers, shape->step, part});
      });
    });
  }
};

}  // namespace lowprec::detail::cpu
