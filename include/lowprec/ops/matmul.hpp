// The arithmetic that a product may use: `lp::gemm<lp::block_int16>(...)`.
#pragma once

#include <concepts>

#include "lowprec/core/executor.hpp"

namespace lowprec {

/// Operands are multiplied exactly as they are stored, and summed in fp32.
struct as_stored {};

/// Where that is faster, each row and column is scaled to integers up to 2896, for every 256 steps
/// of the sum, and multiplied in 16 bits. Elsewhere, and on a GPU, it is `as_stored`.
struct block_int16 {};

/// Where that is faster, both operands are rotated along the sum, each row and column is scaled to
/// int8 for every 256 steps, and those are multiplied. Elsewhere it is `block_int16`.
struct block_int8 {};

namespace detail {

template <class Matmul>
concept product_arithmetic = std::same_as<Matmul, as_stored> || std::same_as<Matmul, block_int16> ||
    std::same_as<Matmul, block_int8>;

template <class Matmul, class Exec>
struct checked_backend {
  static_assert(
      product_arithmetic<Matmul>,
      "lowprec: a product's template argument is lp::as_stored, lp::block_int16 or lp::block_int8");
  using type = typename backend<Exec>::template with_matmul<Matmul>;
};

// cpu::primitives in cpu/backend.hpp, or the GPU's in cuda/backend.cuh.
template <class Matmul, class Exec>
using backend_for = typename checked_backend<Matmul, Exec>::type;

}  // namespace detail
}  // namespace lowprec
