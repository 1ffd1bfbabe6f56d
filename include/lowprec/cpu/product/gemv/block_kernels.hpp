// GEMV over blocks that lie along the sum. Codes are multiplied as they are, and a block's scale
// meets only their sum, so a weight costs too little to hold memory up.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <concepts>
#include <cstdint>

#include "lowprec/cpu/product/gemv/kernels.hpp"
#include "lowprec/cpu/product/pack/integer_scale.hpp"

namespace lowprec::detail::cpu {

// The three multipliers take `step` codes at a time, and each lane sums codes of one block.
//   prepare(a, depth)            puts a row of A, padded to whole steps, in their own order
//   sums(codes, a, k, count)     of `count` codes from `k` on, without their scales
//   per_lane                     neighbours that a lane sums, or 0 if a step lies in one block

// Widens any code to a float.
template <class Isa, class Decoder>
struct widening_multiplier {
  using lanes = typename Isa::f32;
  static constexpr index_t step = smaller(Decoder::length, 4 * Isa::width);
  static constexpr index_t per_lane = 0;

  static void prepare(float* /*a*/, index_t /*depth*/) {}

  template <class Pointer>
  LOWPREC_INLINE static lanes sums(Pointer codes, const float* a, index_t k, index_t count) {
    lanes sum = 0.0F;
    if constexpr (std::same_as<Pointer, const float8_e4m3fn*> && loads_e4m3_pairs<Isa> &&
                  step >= 2 * Isa::width) {
      if (count == step) {
        unroll<step / Isa::width / 2>([&](int pair) LOWPREC_INLINE {
          const index_t i = k + 2 * pair * Isa::width;
          sum = add_e4m3_pair<Isa>(codes + i, a + i, sum);
        });
        return sum * e4m3_pair_gain;
      }
    }
    unroll<step / Isa::width>([&](int i) LOWPREC_INLINE {
      const index_t done = i * Isa::width;
      if (done >= count) return;
      const auto some = static_cast<int>(smaller(count - done, Isa::width));
      sum = lane::mul_add(load_lanes<Isa>(codes + k + done, some), load_lanes<Isa>(a + k + done),
                          sum);
    });
    return sum;
  }
};

// A lane holds eight fp4 as they lie in memory. A is reordered to suit, so they need no shuffle.
template <class Isa>
struct nibble_multiplier {
  using lanes = typename Isa::f32;
  using bits = typename Isa::u32;
  using pointer = packed_pointer<const float4_e2m1fn>;
  static constexpr index_t per_lane = 8;
  static constexpr index_t step = per_lane * Isa::width;

  LOWPREC_INLINE static void prepare(float* a, index_t depth) {
    for (index_t k = 0; k < depth; k += step) {
      bits slices[per_lane];
      load_slices(a + k, slices);
      unroll<per_lane>([&](int i) LOWPREC_INLINE { store(slices[i], a + k, i); });
    }
  }

  LOWPREC_INLINE static lanes sums(pointer codes, const float* a, index_t k, index_t count) {
    const bits eights = load_codes(codes + k, count);
    lanes chains[2] = {0.0F, 0.0F};
    unroll<per_lane>([&](int i) LOWPREC_INLINE {
      chains[i % 2] =
          lane::mul_add(Isa::look_up(eights >> 4 * i, every_value<float4_e2m1fn>.data()),
                        lane::from_bits(load(a + k, i)), chains[i % 2]);
    });
    return chains[0] + chains[1];
  }

 protected:
  LOWPREC_INLINE static bits load(const float* first, int i) {
    return Isa::template load<dword>(first + i * Isa::width, Isa::width);
  }
  LOWPREC_INLINE static void store(const bits& values, float* first, int i) {
    Isa::template store<dword>(first + i * Isa::width, values, Isa::width);
  }
  LOWPREC_INLINE static bits load_codes(pointer codes, index_t count) {
    return Isa::template load<dword>(address_of(codes), static_cast<int>(count / per_lane));
  }

  // Lane j of slice i is element 8 j + i. A round of zips rotates the bits of a place by one.
  LOWPREC_INLINE static void load_slices(const float* a, bits (&slices)[per_lane]) {
    unroll<per_lane>([&](int i) LOWPREC_INLINE { slices[i] = load(a, i); });
    for (int round = 1; round < Isa::width; round *= 2) {
      bits zipped[per_lane];
      unroll<per_lane / 2>([&](int i) LOWPREC_INLINE {
        Isa::zip(slices[i], slices[i + per_lane / 2], zipped[2 * i], zipped[2 * i + 1]);
      });
      unroll<per_lane>([&](int i) LOWPREC_INLINE { slices[i] = zipped[i]; });
    }
  }
};

// The same in integers. Twice an fp4 is one, and each eight of A are scaled to int8.
template <class Isa>
struct int8_nibble_multiplier : nibble_multiplier<Isa> {
  using base = nibble_multiplier<Isa>;
  using typename base::bits, typename base::lanes, typename base::pointer;

  // The registers that a step of A becomes, in half of its room.
  enum part { even_bytes, odd_bytes, compensation, scales };

  LOWPREC_INLINE static void prepare(float* a, index_t depth) {
    for (index_t k = 0; k < depth; k += base::step) {
      bits slices[base::per_lane];
      base::load_slices(a + k, slices);
      bits largest = 0U;
      unroll<base::per_lane>(
          [&](int i) LOWPREC_INLINE { largest = lane::max(largest, slices[i] & 0x7fffffffU); });
      const integer_scale<lanes, 127> scale(largest);
      bits bytes[2] = {0U, 0U};
      unroll<base::per_lane>([&](int i) LOWPREC_INLINE {
        const bits integers = low_integers(lane::from_bits(slices[i]), scale.inverse);
        bytes[i % 2] = bytes[i % 2] | (integers & 0xffU) << i / 2 * 8;
      });
      base::store(bytes[0], a + k / 2, even_bytes);
      base::store(bytes[1], a + k / 2, odd_bytes);
      base::store(Isa::dot_nibbles(0U, doubled.data(), bytes[0], bytes[1]), a + k / 2,
                  compensation);
      base::store(lane::to_bits(scale.value * 0.5F), a + k / 2, scales);
    }
  }

  LOWPREC_INLINE static lanes sums(pointer codes, const float* a, index_t k, index_t count) {
    const float* const own = a + k / 2;
    const bits dots = Isa::dot_nibbles(base::load_codes(codes + k, count), doubled.data(),
                                       base::load(own, even_bytes), base::load(own, odd_bytes));
    return lane::to_float(dots - base::load(own, compensation)) *
           lane::from_bits(base::load(own, scales));
  }

 private:
  // With 12 more, because one side must be unsigned.
  static constexpr auto doubled = [] {
    std::array<std::uint8_t, 16> table{};
    for (std::size_t code = 0; code < table.size(); ++code)
      table[code] = static_cast<std::uint8_t>(2 * every_value<float4_e2m1fn>[code] + 12);
    return table;
  }();
};

// Each lane's scale, in a step that starts with `block`. Blocks have `Length` codes.
template <class Isa, class Multiplier, index_t Length>
LOWPREC_INLINE inline typename Isa::f32 scales_from(const float* scales, std::uint32_t block) {
  if constexpr (Multiplier::step > Length) {
    constexpr int shift = std::countr_zero(std::uint64_t{Length / Multiplier::per_lane});
    return Isa::look_up((Isa::u32::iota() >> shift) + block, scales + block / 16 * 16);
  } else {
    return scales[block];
  }
}

// B's lines have their codes along k, and their scales in an array apart.
//
//   for each four lines of B         which hide the latency of each other's sums
//     for each row of A
//       for each span of k           the lines' scales are decoded
//         for each step              the codes' sums meet their scales
template <class Isa, class Multiplier, class Decoder>
// NOLINTNEXTLINE(readability-function-cognitive-complexity): a loop nest is best read in one piece
void block_gemv(const gemv_job& shared_job) {
  Isa::run([&]() LOWPREC_INLINE {
    using lanes = typename Isa::f32;
    static constexpr int lines = 4;
    static constexpr index_t length = Decoder::length;
    static constexpr index_t step = Multiplier::step;
    const gemv_job job = shared_job;
    const Decoder b = *static_cast<const Decoder*>(job.b);
    const index_t first_line = job.b_offset / job.b_stride;
    const index_t first_k = job.b_offset % job.b_stride;
    for (index_t row = 0; row < job.rows; ++row) {
      auto* const a = reinterpret_cast<float*>(job.a + row * job.a_stride);
      std::fill(a + job.depth, a + round_up(job.depth, step), 0.0F);
      Multiplier::prepare(a, job.depth);
    }
    // The hardware does not foresee the start of the next lines.
    constexpr index_t min_prefetched_codes = 8192;
    const index_t lines_ahead = lines * ceil_div(min_prefetched_codes, lines * job.depth);
    const index_t codes_ahead =
        address_of(b.codes + lines_ahead * b.grid.columns) - address_of(b.codes);
    const index_t scales_ahead = b.grid.spans_rows() ? 0 : lines_ahead * b.grid.scale_columns();
    alignas(line_bytes) float scales[lines][round_up(block_gemv_span / length, 16)]{};

    for (index_t line = 0; line < job.lines; line += lines) {
      for (index_t row = 0; row < job.rows; ++row) {
        const auto* const a = job.row_of_a<float>(row);
        decltype(b.codes) codes[lines];
        const typename Decoder::scale_type* stored_scales[lines];
        lanes sums[lines];
        unroll<lines>([&](int j) LOWPREC_INLINE {
          const auto reader = b.row(first_line + smaller(line + j, job.lines - 1));
          codes[j] = {address_of(reader.codes + first_k)};
          stored_scales[j] = reader.scales + first_k / length;
          sums[j] = 0.0F;
        });

        for (index_t first = 0; first < job.depth; first += block_gemv_span) {
          const index_t end = smaller(first + block_gemv_span, job.depth);
          const index_t blocks = ceil_div(end - first, length);
          for_each_register<Isa>(0, blocks, [&](index_t i, int count) LOWPREC_INLINE {
            unroll<lines>([&](int j) LOWPREC_INLINE {
              const cursor<Isa> at{first / length + i, count};
              at.prefetch(stored_scales[j], scales_ahead);
              store_lanes<Isa>(scales[j] + i, at.load(stored_scales[j]));
            });
          });
          const auto add = [&](index_t k, index_t count) LOWPREC_INLINE {
            const auto block = static_cast<std::uint32_t>(k - first) / std::uint32_t{length};
            unroll<lines>([&](int j) LOWPREC_INLINE {
              cursor<Isa>{}.prefetch(reinterpret_cast<const std::byte*>(address_of(codes[j] + k)),
                                     codes_ahead);
              sums[j] =
                  lane::mul_add(Multiplier::sums(codes[j], a, k, count),
                                scales_from<Isa, Multiplier, length>(scales[j], block), sums[j]);
            });
          };
          index_t k = first;
          for (; k + step <= end; k += step) add(k, step);
          if (k < end) add(k, end - k);
        }

        float shares[Isa::width];
        store_lanes<Isa>(shares, fold_together<Isa, lines>(sums, plus{}));
        unroll<lines>([&](int j) LOWPREC_INLINE {
          job.sums[row * job.sums_stride + line + j] += shares[j * Isa::width / lines];
        });
      }
    }
  });
}

template <class Isa, class Decoder>
gemv_function block_gemv_kernel([[maybe_unused]] bool quantizes_a) {
  if constexpr (holds_nibbles<Decoder>) {
    if constexpr (requires { &Isa::dot_nibbles; }) {
      if (quantizes_a) return block_gemv<Isa, int8_nibble_multiplier<Isa>, Decoder>;
    }
    return block_gemv<Isa, nibble_multiplier<Isa>, Decoder>;
  } else {
    return block_gemv<Isa, widening_multiplier<Isa, Decoder>, Decoder>;
  }
}

}  // namespace lowprec::detail::cpu
