// Muon (Jordan et al., 2024), with the settings of torch.optim.Muon.
#pragma once

#include <cmath>
#include <vector>

#include "lowprec/ops/elementwise.hpp"
#include "lowprec/ops/gemm.hpp"
#include "lowprec/train/rules/tensor_memory.hpp"

namespace lowprec {

/// What a matrix's rate is multiplied by: PyTorch's `adjust_lr_fn`.
enum class muon_lr {
  original,         ///< sqrt(max(1, rows / columns))
  match_rms_adamw,  ///< 0.2 * sqrt(max(rows, columns)), so that AdamW's rate and decay suit it too
  spectral_unclamped  ///< sqrt(rows / columns)
};

/// Moves a matrix along its momentum, made nearly orthogonal by Newton-Schulz steps in bfloat16. It
/// takes only matrices: step it jointly with an AdamW that has the other tensors. A tensor that
/// was added with `splits` moves as those matrices would apart.
struct muon {
  float lr = 1e-3F;
  float weight_decay = 0.1F;
  float momentum = 0.95F;
  bool nesterov = true;
  float ns_coefficients[3] = {3.4445F, -4.775F, 2.0315F};
  float eps = 1e-7F;
  int ns_steps = 5;
  muon_lr adjust_lr_fn = muon_lr::original;

  static constexpr const char* name = "muon";

  void check() const {
    detail::check_not_negative(name, "lr", lr);
    detail::check_not_negative(name, "weight_decay", weight_decay);
    detail::check_range(name, "momentum", momentum, momentum >= 0 && momentum <= 1, "from 0 to 1");
    for (const float each : ns_coefficients)
      detail::check_range(name, "ns_coefficients", each, true, "finite");
    detail::check_range(name, "eps", eps, eps >= 0x1p-126F, "a positive normal float");
    if (ns_steps < 0 || ns_steps > 99)
      detail::fail(name, "ns_steps must be from 0 to 99, not ", ns_steps);
  }

  // What makes it a `tensor_rule`.
  enum stage_name { take_gradient, find_norm, normalize };
  static constexpr int stages = 3;

  static constexpr int max_splits = 8;

  // Each matrix of a tensor has whole chunks of its own.
  struct matrix {
    index_t first;  // element
    index_t rows;
    index_t first_chunk;
    index_t end_chunk;
  };

  struct state {
    index_t size;
    index_t columns;
    float* momentum_buffer;
    bfloat16* direction;
    float* squares;  // for each chunk: their sum, and that sum times `shrink` squared
    float* inverse_norms;
    bfloat16* copy;
    bfloat16* gram;
    bfloat16* polynomial;
    int count;
    matrix matrices[max_splits];

    index_t chunks() const { return matrices[count - 1].end_chunk; }

    LOWPREC_HOST_DEVICE int matrix_of(index_t chunk) const {
      int number = 0;
      while (chunk >= matrices[number].end_chunk) ++number;
      return number;
    }
  };

  static state lay_out(tensor_memory& memory) {
    const auto& shape = memory.shape();
    if (shape.size() != 2) {
      detail::fail(name, "'", memory.name(), "' has shape ", detail::list_text(shape),
                   ", but Muon takes only matrices; give it to another optimizer, and step both "
                   "with lp::step");
    }
    state own{};
    own.size = memory.size();
    own.columns = shape[1];
    index_t first = 0;
    index_t chunk = 0;
    index_t most_rows = 0;
    for (const index_t rows : memory.splits().empty() ? std::vector{shape[0]} : memory.splits()) {
      const index_t chunks = detail::ceil_div(rows * own.columns, detail::chunk_size);
      own.matrices[own.count++] = {first, rows, chunk, chunk + chunks};
      first += rows * own.columns;
      chunk += chunks;
      if (rows > most_rows) most_rows = rows;
    }
    const index_t side = detail::smaller(most_rows, own.columns);
    own.momentum_buffer = memory.saved("momentum_buffer", shape);
    own.direction = memory.scratch<bfloat16>(own.size);
    own.squares = memory.scratch(2 * own.chunks());
    own.inverse_norms = memory.scratch(own.count);
    own.copy = memory.workspace<bfloat16>(most_rows * own.columns);
    own.gram = memory.workspace<bfloat16>(side * side);
    own.polynomial = memory.workspace<bfloat16>(side * side);
    return own;
  }

  static tensor_work work(int stage, const state& own) {
    return stage == find_norm ? tensor_work{own.count, own.chunks()}
                              : tensor_work{own.chunks(), own.size};
  }

  template <class Team, class Tensor>
  LOWPREC_LANEWISE void reduce(int stage, const Team& team, const Tensor& tensor,
                               index_t item) const {
    if (stage == take_gradient) return advance_momentum(team, tensor, item);
    if (stage == find_norm) return invert_norm(team, tensor.state, item);
    const float factor = tensor.state.inverse_norms[tensor.state.matrix_of(item)];
    each_of_chunk(team, tensor, item, [&](const typename Team::cursor& at) LOWPREC_INLINE {
      at.store(tensor.state.direction, at.load(tensor.state.direction) * factor);
    });
  }

  template <class Exec>
  void after(int stage, const Exec& exec, const state& own) const {
    if (stage != normalize) return;
    for (int i = 0; i < own.count; ++i) orthogonalize(exec, own, own.matrices[i]);
  }

  template <class Team, class Tensor>
  LOWPREC_LANEWISE void update(const Team& team, const Tensor& tensor, index_t item) const {
    const matrix& part = tensor.state.matrices[tensor.state.matrix_of(item)];
    const float rate =
        lr * lr_factor(static_cast<float>(part.rows), static_cast<float>(tensor.state.columns));
    const float decay = lr * weight_decay;
    each_of_chunk(team, tensor, item, [&](const typename Team::cursor& at) LOWPREC_INLINE {
      tensor.step(
          at, lane::mul_add(tensor.weight(at), -decay, at.load(tensor.state.direction) * -rate));
    });
  }

 private:
  // Keeps the squares of the largest floats finite.
  static constexpr float shrink = 0x1p-90F;

  // X becomes a X + (b G + c G G) X, where G = X X^T is the smaller of the two Gram matrices.
  template <class Exec>
  void orthogonalize(const Exec& exec, const state& own, const matrix& part) const {
    const auto& [a, b, c] = ns_coefficients;
    const index_t side = detail::smaller(part.rows, own.columns);
    const auto x = view(own.direction + part.first, part.rows, own.columns);
    const auto old = view(own.copy, part.rows, own.columns);
    const auto gram = view(own.gram, side, side);
    const auto polynomial = view(own.polynomial, side, side);
    const auto copy = [&](const array_view<const bfloat16, 2>& from, bfloat16* to) {
      detail::transform_arrays(exec, from.size(), detail::identity{}, detail::exact{},
                               no_saturate{}, to, from.data());
    };
    const bool is_wide = part.rows <= own.columns;
    for (int step = 0; step < ns_steps; ++step) {
      gemm(exec, is_wide ? x : transposed(x), is_wide ? transposed(x) : x, gram);
      copy(gram, own.polynomial);
      gemm(exec, gram, gram, polynomial, axpby{c, b});
      copy(x, own.copy);
      gemm(exec, is_wide ? polynomial : old, is_wide ? old : polynomial, x, axpby{1, a});
    }
  }

  LOWPREC_HOST_DEVICE float lr_factor(float rows, float columns) const {
    if (adjust_lr_fn == muon_lr::match_rms_adamw)
      return 0.2F * lane::sqrt(lane::max(rows, columns));
    return lane::sqrt(lane::max(rows / columns, adjust_lr_fn == muon_lr::original ? 1.0F : 0.0F));
  }

  template <class Team, class Tensor, class F>
  LOWPREC_LANEWISE static void each_of_chunk(const Team& team, const Tensor& tensor, index_t item,
                                             const F& f) {
    const matrix& part = tensor.state.matrices[tensor.state.matrix_of(item)];
    const index_t first = part.first + (item - part.first_chunk) * detail::chunk_size;
    const index_t end = part.first + part.rows * tensor.state.columns;
    team.each(first, detail::smaller(first + detail::chunk_size, end), f);
  }

  template <class Team, class Tensor>
  LOWPREC_LANEWISE void advance_momentum(const Team& team, const Tensor& tensor,
                                         index_t item) const {
    using lanes = typename Team::lanes;
    const state& own = tensor.state;
    const auto blend = [&](const lanes& old, const lanes& fresh) LOWPREC_INLINE {
      return lane::clamp_magnitude(lane::mul_add(old, momentum, fresh * (1 - momentum)),
                                   0x1.fep127F);
    };
    lanes plain = 0.0F;
    lanes shrunk = 0.0F;
    each_of_chunk(team, tensor, item, [&](const typename Team::cursor& at) LOWPREC_INLINE {
      const lanes gradient = tensor.gradient(at);
      const lanes average = blend(at.load(own.momentum_buffer), gradient);
      const lanes direction = nesterov ? blend(average, gradient) : average;
      at.store(own.momentum_buffer, average);
      at.store(own.direction, direction);
      plain = lane::mul_add(direction, direction, plain);
      // Only large values need it, and the squares of the others would be slow subnormals.
      const lanes small = lane::max(lane::abs(direction), 0x1p30F) * float{shrink};
      shrunk = lane::mul_add(small, small, shrunk);
    });
    const float sums[] = {team_sum(team, plain), team_sum(team, shrunk)};
    if (team.leads()) own.squares[2 * item] = sums[0], own.squares[2 * item + 1] = sums[1];
  }

  template <class Team>
  LOWPREC_LANEWISE void invert_norm(const Team& team, const state& own, index_t number) const {
    const matrix& part = own.matrices[number];
    const float* const squares = own.squares + 2 * part.first_chunk;
    double share = 0;
    team.each_index(part.end_chunk - part.first_chunk, [&](index_t i) LOWPREC_INLINE {
      const float plain = squares[2 * i];
      share += lane::is_finite(plain)
                   ? double{plain}
                   : double{squares[2 * i + 1]} / double{shrink} / double{shrink};
    });
    const double norm = std::sqrt(team.reduce(share, detail::plus{}));
    if (team.leads())
      own.inverse_norms[number] = static_cast<float>(1 / (norm > double{eps} ? norm : double{eps}));
  }
};

}  // namespace lowprec
