// The table that plans are made from: each CPU's multiply-add units, and the sizes at which one
// algorithm overtakes another. A new unit is a row here, and its instruction in cpu/isa/.
#pragma once

#include <bit>
#include <string_view>
#include <tuple>
#include <type_traits>
#include <utility>

#include "lowprec/cpu/dispatch.hpp"
#include "lowprec/number/lane.hpp"

namespace lowprec::detail::cpu {

// What a unit multiplies. Operands are converted to it while they are packed.
enum class packed_type { f32, bf16, int16, int8 };

// The time of a multiply-add, against the same CPU's fp32. A feature bit does not tell it.
struct unit_cost {
  float usual;
  vendor slow_vendor = vendor::other;  // whose CPUs take longer
  float slow = 0;

  constexpr float on(vendor maker) const { return slow > 0 && maker == slow_vendor ? slow : usual; }
};

// A family of micro-kernels: one multiply-add instruction, with its tile shapes and block sizes.
struct unit {
  std::string_view name;
  isa_level first;  // it serves the CPUs from `first` to `last`
  isa_level last;
  packed_type element;
  int lanes;  // of 32 bits, in a register
  int kr;     // elements in a lane, which are neighbours along k
  int ku;     // steps of k in one instruction: kr, or more for one that multiplies matrices
  int mr[4];  // the rows of a register tile that is 1, 2, 3 and 4 registers wide; 0 for none
  index_t max_kc;
  index_t b_block_kib;  // for the packed block of B: half of L2
  index_t min_extent;   // of m, n and k, below which converting costs more than the unit saves
  int sparse_percent;   // a sparse kernel's speed for each term, against the micro-kernel's; or 0
  unit_cost cost;

  constexpr bool is_matrix() const { return ku > kr; }
  constexpr bool sums_in_16_bits() const {
    return element == packed_type::int8 && last == isa_level::avx2;
  }
  constexpr bool is_integer() const { return element >= packed_type::int16; }

  // These two shift, because a division would slow a small product down.
  constexpr index_t registers_for(index_t lines) const {
    return (lines + lanes - 1) >> std::countr_zero(static_cast<unsigned>(lanes));
  }
  constexpr index_t dwords_for(index_t steps) const {
    return (steps + kr - 1) >> std::countr_zero(static_cast<unsigned>(kr));
  }

  constexpr int max_registers() const {
    int count = 0;
    while (count < 4 && mr[count] > 0) ++count;
    return count;
  }
};

// The last rows of a panel of A take tiles of this height, where a whole one would waste more.
constexpr int short_mr(int mr) { return mr > 6 ? 4 : 2; }

// Below this, a sparse kernel's loop overhead outweighs the terms that it skips.
inline constexpr index_t min_sparse_depth = 64;

// The unit that every instruction set has. `dot` adds the products within each lane to its sum.
template <class Isa>
struct fp32_fma : Isa {
  LOWPREC_INLINE static auto dot(const typename Isa::u32& a, const typename Isa::u32& b,
                                 const typename Isa::f32& sum) {
    return lane::mul_add(lane::from_bits(a), lane::from_bits(b), sum);
  }
};

template <class Isa, class Dot = fp32_fma<Isa>>
struct unit_row : unit {
  using isa = Isa;
  using dot = Dot;
};

// Defined only where the compiler targets them.
struct portable;
struct neon;
struct neon_sdot;
struct neon_smmla;
struct neon_bfmmla;
struct avx2;
struct avx2_vpmaddwd;
struct avx2_vpmaddubsw;
struct avx2_vpdpbusd;
struct avx512;
struct avx512_vdpbf16ps;
struct avx512_vpdpwssd;
struct avx512_vpdpbusd;
struct avx512_int8_bf16;
struct amx;

// A tile's accumulators, one row of B and one broadcast must fit the registers, of which x86 has 16
// before AVX-512. `mr` stays within 8 there, because rows a power of two apart share a set of L1.
// Without VNNI, AVX-512 multiplies int16 no faster than fp32. Sparse speeds are Zen 3's and Zen
// 4's. The costs on Arm and Intel come from the vendors' peaks, and AMX's allow for its loads.
// AMX's `mr` is that of one tile register, of which its kernel takes 2 by 2.
struct native_units {
  using on = isa_level;
  using of = packed_type;
  using by = vendor;

  // clang-format off
  static constexpr std::tuple rows{
    //                                 name             first            last             element    lanes kr ku  mr                max_kc B KiB min sparse cost
    unit_row<portable>{                {"portable fp32", on::portable,    on::portable,    of::f32,   4,    1, 1,  {8, 4},           576,   128,  0,  0,     {1}}},
    unit_row<neon>{                    {"neon fp32",     on::neon,        on::neon_mmla,   of::f32,   4,    1, 1,  {12, 8, 8, 6},    576,   256,  0,  0,     {1}}},
    unit_row<neon, neon_sdot>{         {"neon sdot",     on::neon_dot,    on::neon_mmla,   of::int8,  4,    4, 4,  {12, 8, 8, 6},    2304,  256,  16, 0,     {0.27F}}},
    unit_row<neon, neon_smmla>{        {"neon smmla",    on::neon_mmla,   on::neon_mmla,   of::int8,  4,    4, 8,  {8, 8, 6},        2304,  256,  16, 0,     {0.16F, by::apple, 0.3F}}},
    unit_row<neon, neon_bfmmla>{       {"neon bfmmla",   on::neon_mmla,   on::neon_mmla,   of::bf16,  4,    2, 4,  {8, 8, 6},        1152,  256,  0,  0,     {0.3F, by::apple, 2}}},
    unit_row<avx2>{                    {"avx2 fp32",     on::avx2,        on::avx2_vnni,   of::f32,   8,    1, 1,  {8, 6, 4},        576,   256,  0,  28,    {1}}},
    unit_row<avx2, avx2_vpmaddwd>{     {"avx2 int16",    on::avx2,        on::avx2_vnni,   of::int16, 8,    2, 2,  {8, 6},           256,   256,  32, 28,    {0.7F}}},
    unit_row<avx2, avx2_vpmaddubsw>{   {"avx2 int8",     on::avx2,        on::avx2,        of::int8,  8,    4, 4,  {8, 6},           2304,  256,  16, 0,     {0.4F}}},
    unit_row<avx2, avx2_vpdpbusd>{     {"avx2 int8",     on::avx2_vnni,   on::avx2_vnni,   of::int8,  8,    4, 4,  {8, 6},           2304,  256,  16, 0,     {0.25F}}},
    unit_row<avx512>{                  {"avx512 fp32",   on::avx512,      on::amx,         of::f32,   16,   1, 1,  {8, 8, 8, 6},     576,   512,  0,  52,    {1}}},
    unit_row<avx512, avx512_vpdpwssd>{ {"avx512 int16",  on::avx512_vnni, on::amx,         of::int16, 16,   2, 2,  {8, 8, 8, 6},     256,   512,  32, 52,    {0.6F}}},
    unit_row<avx512, avx512_vpdpbusd>{ {"avx512 int8",   on::avx512_vnni, on::avx512_vnni, of::int8,  16,   4, 4,  {8, 8, 8, 6},     2304,  512,  16, 0,     {0.25F}}},
    unit_row<avx512, avx512_int8_bf16>{{"avx512 int8",   on::avx512_bf16, on::amx,         of::int8,  16,   4, 4,  {8, 8, 8, 6},     2304,  512,  16, 0,     {0.25F}}},
    unit_row<avx512, avx512_vdpbf16ps>{{"avx512 bf16",   on::avx512_bf16, on::amx,         of::bf16,  16,   2, 2,  {8, 8, 8, 6},     1152,  512,  0,  52,    {0.5F, by::intel, 2}}},
    unit_row<avx512, amx>{             {"amx bf16",      on::amx,         on::amx,         of::bf16,  16,   2, 32, {16, 16, 16, 16}, 1152,  512,  0,  0,     {0.12F}}},
    unit_row<avx512, amx>{             {"amx int8",      on::amx,         on::amx,         of::int8,  16,   4, 64, {16, 16, 16, 16}, 2304,  512,  16, 0,     {0.06F}}}};
  // clang-format on
};

// One CPU's units, and the thresholds of its plans. Those that decide how a sum is split or ordered
// also decide the bits of a result.
struct cpu_table {
  const unit* units[8]{};  // fp32 first, and at last nulls
  vendor maker = vendor::other;
  bool shuffles_bytes = false;  // it has `dot_nibbles`

  // What the packed GEMM spends on layouts, in fp32 multiply-adds: on a call, on each matrix, and
  // on each row of A. Without its prefetches and deep blocks, each term takes so much longer.
  float call_cost = 24000;
  float matrix_cost = 12000;
  float row_cost = 320;
  float small_slowdown = 0.06F;
  float packing_cost = 3;           // for an element of B
  index_t folding_cycles = 6;       // to add up the lanes of a dot product, and store it
  index_t tile_folding_cycles = 4;  // the same within a tile of them
  index_t storing_cycles = 6;       // for a register of sums that goes through the epilogue
  index_t transposing_cycles = 5;   // for a register of B
  index_t decoding_cycles = 5;      // likewise, from an 8-bit type

  // GEMV takes more than its usual rows once the sums are long enough to pay for reducing them.
  index_t min_gemv_dot_k = 512;
  // A large k-major B is swapped with A, because A needs no packing, if k is long enough to pay for
  // transposing C.
  index_t min_swapped_k = 512;
  index_t max_swapped_m = 256;
  // With this many columns GEMV has enough tasks without split-K, and reads B from end to end.
  index_t max_split_gemv_n = 255;
  // Each split is this long, so that adding up the splits takes under 1% of the time.
  index_t min_k_per_split = 2048;
  // Each thread that is woken gets at least this many multiply-adds, or about 10 microseconds.
  double min_work_per_thread = 1 << 20;
  index_t tasks_per_thread = 8;
  // With a shorter sum, a tile is finished before a prefetch of its output could help.
  index_t min_prefetched_k = 32;
  index_t min_prefetched_sums = index_t{1} << 20;  // of an output that comes from memory even so
  // A direct convolution with a larger output finds its tensors outside L2, and prefetches them.
  index_t max_cached_sums = index_t{1} << 17;
  // With more channels, a row of taps is long enough to be read where it lies.
  index_t max_few_channels = 4;
  // Beside the product, in steps of k: what the packed GEMM spends on listing and storing a row.
  float row_steps = 64;
  // col2im pays while patches are short, and adding them up is little beside the product.
  index_t max_col2im_channels = 32;  // with an fp32 unit
  index_t max_col2im_filters = 128;
  index_t slice_tasks = 16;  // each cut of an image repeats the work on a margin
  // What int8 adds to a product, in fp32 multiply-adds: for each element of an operand, and for
  // each sum in each block. Measured on Zen 5.
  float quantizing_cost = 18;
  float rescaling_cost = 3;
  // The same for each sum in each block of a B whose codes are multiplied, with the tile's setup.
  float block_scaling_cost = 4;
};

template <class Units = native_units>
constexpr cpu_table table_for(isa_level level, vendor maker = vendor::other) {
  cpu_table table{.maker = maker, .shuffles_bytes = level != isa_level::portable};
  int count = 0;
  const auto offer = [&](const unit& row) {
    if (row.first <= level && level <= row.last) table.units[count++] = &row;
  };
  std::apply([&](const auto&... rows) { (offer(rows), ...); }, Units::rows);
  return table;
}

// Asking for AMX's tiles changes the process, so only a product whose types suit them does that.
// Any other, and any that is refused, plans as the same CPU without tiles would.
template <class Dispatch>
const cpu_table& active_table(bool wants_tiles) {
  using units = typename Dispatch::units;
  if (Dispatch::level() == isa_level::amx && !(wants_tiles && Dispatch::obtain_tiles())) {
    static const cpu_table without_tiles = table_for<units>(isa_level::avx512_bf16, own_vendor());
    return without_tiles;
  }
  static const cpu_table table = table_for<units>(Dispatch::level(), own_vendor());
  return table;
}

template <class Units, std::size_t Row>
using row_at = std::tuple_element_t<Row, std::remove_const_t<decltype(Units::rows)>>;

// A row as kernels take it: its instructions, and its numbers as constants.
template <class Units, std::size_t Row>
struct unit_type : row_at<Units, Row>::dot {
  using isa = typename row_at<Units, Row>::isa;
  static constexpr const unit& spec = std::get<Row>(Units::rows);
};

// Calls `f` with the `unit_type` of `chosen`, which multiplies `Element`.
template <class Dispatch, packed_type Element, class F>
void visit_unit(const unit& chosen, const F& f) {
  using units = typename Dispatch::units;
  Dispatch::visit([&]<class Isa>(Isa) {
    const auto offer = [&]<std::size_t Row>(std::integral_constant<std::size_t, Row>) {
      if constexpr (std::is_same_v<typename row_at<units, Row>::isa, Isa> &&
                    std::get<Row>(units::rows).element == Element) {
        if (&chosen == &std::get<Row>(units::rows)) f(unit_type<units, Row>{});
      }
    };
    [&]<std::size_t... Row>(std::index_sequence<Row...>) {
      (offer(std::integral_constant<std::size_t, Row>{}), ...);
    }
    (std::make_index_sequence<std::tuple_size_v<decltype(units::rows)>>{});
  });
}

}  // namespace lowprec::detail::cpu
