// An output layer fused with its loss, for a vocabulary whose logits would fill the memory.
//
// The logits are floats, and exist only for a chunk of classes at a time. The dense backward
// computes them again unless they were saved. That takes no longer than summing the weights'
// gradient over chunks of rows would, and needs no float copy of that gradient. Under `block_int8`
// a CPU trains with the sparse path of ops/loss/ instead, which has one dense product in place of
// these four.
#pragma once

#include <concepts>
#include <cstddef>
#include <optional>
#include <string_view>
#include <type_traits>
#include <utility>
#include <variant>

#include "lowprec/ops/cross_entropy.hpp"
#include "lowprec/ops/linear.hpp"
#include "lowprec/ops/loss/counted_rows.hpp"
#include "lowprec/ops/loss/sparse_backward.hpp"
#include "lowprec/ops/loss/sparse_forward.hpp"
#include "lowprec/ops/quantize/int8_operand.hpp"

namespace lowprec {

struct linear_cross_entropy_options {
  extent ignore_index = -100;
  float label_smoothing = 0;
  /// A CPU leaves out the rows whose label is ignored. A GPU does so if it is told that at most
  /// this many labels are not ignored. If there are more, a CPU throws, and a GPU gives NaN.
  std::optional<index_t> max_counted = {};
  guard_options guard = {};
  /// Chooses the improbable classes that get a gradient, where the gradients are sparse.
  stochastic noise = {};
  /// If this is false, a dense forward saves `rows * classes` numbers of the type of `x`, and its
  /// backward has one product less.
  bool recompute_logits = true;
};

namespace detail {

enum class saved_logits { none, dense, sparse };

}  // namespace detail

/// What one forward writes. `T` is the element type of `x`.
template <class T, class Exec = parallel>
struct saved_linear_cross_entropy : saved_cross_entropy<Exec> {
  using saved_cross_entropy<Exec>::saved_cross_entropy;

  /// Whether the latest forward sampled the classes, so that its backward has sparse products.
  bool is_sparse() const { return logits_are == detail::saved_logits::sparse; }

  // For the library. The buffers fit all rows, so that a batch with more labels allocates nothing.
  buffer<detail::row_key, Exec> order{0, this->executor()};
  buffer<T, Exec> gathered_x{0, this->executor()};
  int8_operand<T, Exec> quantized_x{gemm_side::b, this->executor()};
  buffer<float, Exec> bias_memory{0, this->executor()};
  array_view<const float, 1> float_bias;
  detail::row_shape kept_shape;
  guard_options guard;
  buffer<T, Exec> exponentials{0, this->executor()};  // chunk after chunk
  buffer<float, Exec> references{0, this->executor()};
  detail::saved_logits logits_are = detail::saved_logits::none;
  std::conditional_t<detail::backend<Exec>::is_host_memory, detail::sparse_softmax<serial>,
                     std::monostate>
      sparse;
};

namespace detail {

// A GPU multiplies as stored, and its tensor cores are faster with dense products.
template <class Matmul, class Exec>
inline constexpr bool has_sparse_path =
    std::is_same_v<Matmul, block_int8>&& backend<Exec>::is_host_memory;

template <class Matmul, class Exec>
bool samples_classes(index_t rows, const auto& weight) {
  return has_sparse_path<Matmul, Exec> &&
         sparse_shape{rows, weight.extent(0), weight.extent(1)}.pays();
}

// A logit's error is exponentiated. In int8 it is 0.17 for GPT-2, whose logits are about -100.
// The input's gradient reaches every layer, and in int8 makes SmolLM2 forget more of other texts.
template <class Matmul>
using finer_than_int8 = std::conditional_t<std::same_as<Matmul, block_int8>, block_int16, Matmul>;

struct chunk_plan {
  index_t classes;  // in each chunk but the last
  index_t room;     // for its logits, however many rows count, so that no later batch allocates

  template <class Exec>
  static chunk_plan of(index_t rows, index_t kept, index_t all_classes) {
    // On a CPU a chunk stays in the last cache. On a GPU each costs six launches.
    constexpr index_t wanted = index_t{1} << (backend<Exec>::is_host_memory ? 20 : 26);
    constexpr index_t unit = 384;  // classes that make whole tiles on every back end
    return {larger(wanted / larger(kept, 1) / unit, 2) * unit,
            round_up(smaller(rows * all_classes, larger(wanted, rows * 2 * unit)), 128)};
  }
};

// cuBLASLt takes only an epilogue whose bias has the type of the result.
template <class Exec, class Bias>
array_view<const float, 1> as_floats(const Exec& exec, const array_view<const Bias, 1>& bias,
                                     buffer<float, Exec>& memory) {
  const auto floats = memory.shaped(bias.shape());
  transform_arrays(exec, bias.size(), identity{}, nearest_even{}, no_saturate{}, floats.data(),
                   bias.data());
  return floats;
}

// The weights' gradient multiplies every chunk by the same `x`. This quantises `x` for the first
// product that takes int8, and reuses it.
template <class T, class Exec>
struct products_sharing_x : matrix_products {
  int8_operand<T, Exec>& quantized_x;
  bool& is_quantized;

  template <product Which, class Matmul, class Executor>
  void multiply(const Executor& exec, const auto& dy, const auto& x, const auto& dw,
                const auto& epilogue) const {
    // The guard passes another executor when it asks for the plan.
    if constexpr (std::same_as<Matmul, block_int8> && std::same_as<Executor, Exec> &&
                  takes_integers<Matmul, Exec>) {
      if (gemm_takes_int8(exec, transposed(dy), x)) {
        if (!std::exchange(is_quantized, true)) quantize(exec, x, quantized_x);
        return gemm<block_int8>(exec, transposed(dy), quantized_x, dw, epilogue);
      }
    }
    matrix_products::multiply<Which, Matmul>(exec, dy, x, dw, epilogue);
  }
};

// In this and the next functions, `pass` is a `guarded_pass` or a `layer_arithmetic`.
template <class Matmul, class T, class W>
logit_chunk<float> find_logits(const auto& exec, auto& pass, const array_view<const T, 2>& x,
                               const array_view<const W, 2>& weight,
                               const array_view<const float, 1>& bias, index_t first, index_t count,
                               float* memory) {
  pass.template multiply<finer_than_int8<Matmul>>(
      exec, product_of<product::forward>(x, sliced(weight, 0, first, count)),
      view(memory, x.extent(0), count),
      optional_bias<float>{bias.size() > 0 ? view(bias.data() + first, count) : bias});
  return {memory, first, count};
}

struct logit_options {
  float smoothing;
  bool may_save;
  std::optional<stochastic> noise = {};  // with which it tries the sparse path
};

template <class Matmul, class Exec, class T, class W, class Bias, class Label>
void run_linear_cross_entropy(const Exec& exec, auto& pass, array_view<const T, 2> x,
                              const array_view<const W, 2>& weight,
                              const array_view<const Bias, 1>& bias,
                              const label_reader<Label>& labels, index_t kept,
                              const logit_options& options,
                              saved_linear_cross_entropy<T, Exec>& saved,
                              buffer<std::byte, Exec>& workspace) {
  const profile_part part("the output layer");
  const auto [rows, inputs] = x.shape();
  const auto& [smoothing, may_save, noise] = options;
  // A step that falls back from the sparse path should not need much more memory than the others.
  const bool saves_dense = may_save && !noise;
  const index_t classes = weight.extent(0);
  saved.kept_shape = {kept, inputs};
  softmax_row* const statistics = saved.begin(rows, classes, kept, smoothing);
  if (kept < rows) {
    row_key* const order = saved.order.shaped({2, rows}).data();
    row_key* const keys = order + rows;
    T* const gathered = saved.gathered_x.shaped(x.shape()).data();
    launch_ranges(exec, rows, row_keys_body<Label>{labels, rows, keys});
    backend<Exec>::sort(exec, keys, order, rows, static_cast<row_key>(2 * rows), workspace);
    launch(exec, kept, inputs,
           gather_rows_kernel<Label, T>{
               order, {rows, inputs}, kept, x.data(), labels, gathered, statistics});
    x = view(gathered, kept, inputs);
  } else {
    launch_ranges(exec, rows, start_rows_body<Label>{labels, statistics});
  }

  saved.float_bias = as_floats(exec, bias, saved.bias_memory);
  saved.logits_are = saves_dense ? saved_logits::dense : saved_logits::none;
  if constexpr (has_sparse_path<Matmul, Exec>) {
    if (noise) {
      // One row is kept even if none counts.
      const index_t counted = statistics->label == softmax_row::ignored ? 0 : kept;
      const bool has_sampled = sparse_forward(x.data(), counted, weight, saved.float_bias,
                                              smoothing, *noise, statistics, saved.sparse)
                                   .run(exec, rows, workspace);
      if (has_sampled) return saved.logits_are = saved_logits::sparse, saved.summarize(exec);
      for (index_t row = 0; row < counted; ++row) statistics[row] = {statistics[row].label};
    }
  }
  const auto chunk = chunk_plan::of<Exec>(rows, kept, classes);
  auto* const memory = array_in<float>(workspace, chunk.room);
  if (saves_dense) {
    saved.exponentials.shaped({rows, classes});
    saved.references.shaped(
        {rows, ceil_div(classes, chunk_plan::of<Exec>(rows, rows, classes).classes)});
  }
  for (index_t first = 0; first < classes; first += chunk.classes) {
    const index_t count = smaller(classes - first, chunk.classes);
    const auto logits =
        find_logits<Matmul>(exec, pass, x, weight, saved.float_bias, first, count, memory);
    saved.take_logits(exec, logits);
    if (saves_dense)
      launch(
          exec, kept, count,
          save_exponentials_kernel<T>{logits, statistics, saved.exponentials.data() + first * kept,
                                      saved.references.data() + first / chunk.classes * kept});
  }
  saved.summarize(exec);
}

// `x` has the rows that were kept, of `rows`. Returns their gradient, which is in the workspace.
template <class Matmul, class Exec, class T, class W, class Gradient>
const float* run_dense_backward(const Exec& exec, auto& pass, index_t rows,
                                const array_view<const T, 2>& x,
                                const array_view<const W, 2>& weight,
                                saved_linear_cross_entropy<T, Exec>& saved,
                                const gradient_scale& scale,
                                const linear_gradients<T, Gradient>& gradients,
                                buffer<std::byte, Exec>& workspace) {
  const auto& [dx, dw, db] = gradients;
  const auto [kept, inputs] = x.shape();
  const index_t classes = weight.extent(0);

  // The workspace has the logits, the sums of dx, and the logits' gradient. The logits come first
  // because `column_sums`, which runs when they are no longer needed, uses its start too.
  const auto chunk = chunk_plan::of<Exec>(rows, kept, classes);
  const index_t floats = chunk.room + round_up(rows * inputs, 128);
  auto* const memory = array_in<float>(workspace, floats + chunk.room * index_t{sizeof(T)} / 4);
  const auto dx_sums = view(memory + chunk.room, kept, inputs);
  T* const d_memory = static_cast<T*>(static_cast<void*>(memory + floats));

  bool is_quantized = false;
  const products_sharing_x<T, Exec> sharing_x{{}, saved.quantized_x, is_quantized};
  if constexpr (std::same_as<Matmul, block_int8> && takes_integers<Matmul, Exec>) {
    if (!dw.is_skipped()) saved.quantized_x.reset(rows, inputs);  // makes room for all rows
  }

  for (index_t first = 0; first < classes; first += chunk.classes) {
    const index_t count = smaller(classes - first, chunk.classes);
    const auto find_gradient = [&](const auto& logits) {
      saved.run_backward(exec, logits, scale, gradient_target<T>{d_memory, false});
    };
    if (saved.logits_are == saved_logits::dense) {
      find_gradient(logit_chunk<T>{saved.exponentials.data() + first * kept, first, count,
                                   saved.references.data() + first / chunk.classes * kept});
    } else {
      find_gradient(
          find_logits<Matmul>(exec, pass, x, weight, saved.float_bias, first, count, memory));
    }
    const array_view<const T, 2> d_logits = view(d_memory, kept, count);
    // The guard judges the sum over all chunks, because it is there that the weights' mean cancels.
    if (!dx.is_skipped())
      pass.template multiply<finer_than_int8<Matmul>>(
          exec, product_of<product::input_gradient>(d_logits, sliced(weight, 0, first, count)),
          dx_sums, epilogue_for(first > 0),
          {.is_first = first == 0, .is_last = first + count == classes});
    if (!dw.is_skipped())
      pass.template multiply<Matmul>(exec,
                                     product_of<product::weight_gradient>(d_logits, x, sharing_x),
                                     sliced(dw.values, 0, first, count),
                                     epilogue_for(dw.accumulates), {.is_first = first == 0});
    if (!db.is_skipped())
      run_column_sums(exec, {kept, count}, d_logits.data(), db.target().from(first), workspace);
  }
  return dx_sums.data();
}

template <class Matmul, class Exec, class T, class W, class Gradient>
void run_linear_cross_entropy_backward(const Exec& exec, auto& pass, array_view<const T, 2> x,
                                       const array_view<const W, 2>& weight,
                                       saved_linear_cross_entropy<T, Exec>& saved,
                                       const gradient_scale& scale,
                                       const linear_gradients<T, Gradient>& gradients,
                                       buffer<std::byte, Exec>& workspace) {
  const profile_part part("the output layer");
  const auto& [dx, dw, db] = gradients;
  const auto [rows, inputs] = x.shape();
  const index_t kept = saved.kept_shape.rows;
  if (kept < rows) x = view(saved.gathered_x.data(), kept, inputs);
  const float* kept_dx = nullptr;
  if (!saved.is_sparse()) {
    kept_dx =
        run_dense_backward<Matmul>(exec, pass, rows, x, weight, saved, scale, gradients, workspace);
  } else if constexpr (has_sparse_path<Matmul, Exec>) {
    kept_dx = sparse_backward(saved.sparse, x.data(), weight.data(), scale.share_of(kept),
                              dw.target(), db.target())
                  .run(exec, rows, !dx.is_skipped(), workspace);
  }
  if (!dx.is_skipped())
    launch(exec, rows, inputs,
           scatter_rows_kernel<T>{kept < rows ? saved.order.data() : nullptr,
                                  {rows, inputs},
                                  kept,
                                  kept_dx,
                                  dx.target()});
}

}  // namespace detail

/// `cross_entropy` of `x * transposed(weight) + bias`, without ever holding all logits. The
/// arguments are as for `linear` and `cross_entropy`.
template <class Matmul = as_stored, class Exec, class T, class W, class Label, class Bias = W>
guard_choice linear_cross_entropy(const Exec& exec, const detail::input<T>& x,
                                  const array_view<W, 2>& weight, const array_view<Bias, 1>& bias,
                                  const array_view<Label, 1>& labels,
                                  saved_linear_cross_entropy<T, Exec>& saved,
                                  buffer<std::byte, Exec>& workspace,
                                  detail::guard_argument<Matmul> guard = {},
                                  const linear_cross_entropy_options& options = {}) {
  constexpr std::string_view name = "linear_cross_entropy";
  const index_t rows = x.extent(0);
  detail::check_element_types<T, W, Bias>();
  detail::check_one_stream(name, exec, saved.executor());
  detail::check_at_least(name, "the number of classes", weight.extent(0), 1);
  detail::dense_arguments call(name, exec);
  detail::check_linear_inputs(call, x, weight, bias);
  const auto reader = detail::checked_labels(name, exec, labels, rows, weight.extent(0), options);
  const index_t kept = detail::rows_to_keep<Exec>(name, reader, rows, options.max_counted);
  guard.options = options.guard;
  const bool trains = !options.guard.is_evaluation;
  detail::logit_options of_logits{options.label_smoothing, trains && !options.recompute_logits};
  if (trains && detail::samples_classes<Matmul, Exec>(rows, weight))
    of_logits.noise = detail::checked_rounding(name, exec, options.noise);
  detail::run_linear_cross_entropy<Matmul>(exec, guard, x, detail::input<W>(weight),
                                           detail::input<Bias, 1>(bias), reader, kept, of_logits,
                                           saved, workspace);
  if (saved.is_sparse()) guard.options.recomputation_of = guard_choice::as_requested;
  saved.guard = guard.options;
  return guard.options.recomputation_of;
}

/// The gradients of `scale` times the loss. `x`, `weight` and `guard` are those of the forward.
template <class Matmul = as_stored, class Exec, class T, class W,
          class Gradient = std::remove_const_t<W>>
void linear_cross_entropy_backward(
    const Exec& exec, const detail::input<T>& x, const array_view<W, 2>& weight,
    saved_linear_cross_entropy<T, Exec>& saved, const gradient_scale& scale,
    const linear_gradients<std::type_identity_t<T>, Gradient>& gradients,
    buffer<std::byte, Exec>& workspace, detail::guard_argument<Matmul> guard = {}) {
  constexpr std::string_view name = "linear_cross_entropy_backward";
  saved.check_backward(name, exec, x.extent(0), weight.extent(0), scale);
  detail::check_shape(name, "x", x, {x.extent(0), saved.kept_shape.columns});
  // Otherwise the logits would not be those that the saved statistics are of.
  if ((saved.guard.recomputation_of != guard_choice::none) !=
          detail::takes_integers<Matmul, Exec> ||
      (saved.is_sparse() && !detail::has_sparse_path<Matmul, Exec>))
    detail::fail(name, "its template argument, the arithmetic, must be that of the forward");
  detail::dense_arguments call(name, exec);
  detail::check_linear_inputs(call, x, weight);
  detail::check_linear_gradients(call, x.extent(0), weight, gradients);
  guard.options = saved.guard;
  if constexpr (detail::takes_integers<Matmul, Exec>) guard.guard->begin_backward(x, guard.options);
  detail::run_linear_cross_entropy_backward<Matmul>(exec, guard, x, detail::input<W>(weight), saved,
                                                    scale, gradients, workspace);
}

}  // namespace lowprec
