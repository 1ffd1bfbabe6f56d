// The kernels for bfloat16, int8 and tile registers, in the shapes of AVX-512, on any CPU.
#include "support/amx_model.hpp"
#include "support/attention.hpp"
#include "support/pinned.hpp"
#include "support/products.hpp"

namespace {

namespace cpu = lp::detail::cpu;

struct stand_in : cpu::portable {
  static int append_nonzero(const u32& values, const u32& magnitude_bits, const u32& tags,
                            void* value_list, void* tag_list) {
    int count = 0;
    for (int i = 0; i < width; ++i) {
      static_cast<cpu::dword*>(value_list)[count] = values.v[i];
      static_cast<cpu::dword*>(tag_list)[count] = tags.v[i];
      count += (values.v[i] & magnitude_bits.v[i]) != 0 ? 1 : 0;
    }
    return count;
  }
};

struct pair_dot : stand_in {
  using pair_isa = pair_dot;

  static f32 dot(const u32& a, const u32& b, const f32& sum) {
    using lp::lane::from_bits;
    return sum + from_bits(a & 0xffff0000U) * from_bits(b & 0xffff0000U) +
           from_bits(a << 16) * from_bits(b << 16);
  }

  static u32 load_pairs(const void* source, int count) {
    std::uint16_t halves[2 * width]{};
    std::memcpy(halves, source, static_cast<std::size_t>(count) * sizeof *halves);
    return load<cpu::dword>(halves, width);
  }

  static void store_flushed_bfloat16(void* target, const f32& values, int count) {
    for (int i = 0; i < count; ++i)
      static_cast<lp::bfloat16*>(target)[i] = lp::bfloat16(values.v[i]);
  }

  static void store_bfloat16_pair(void* target, const f32& low, const f32& high, int count) {
    store_flushed_bfloat16(target, low, std::min(count, width));
    store_flushed_bfloat16(static_cast<lp::bfloat16*>(target) + width, high, count - width);
  }
};

struct byte_dot : stand_in {
  static constexpr bool takes_unsigned_a = true;

  static u32 dot(const u32& a, const u32& b, u32 sum) {
    for (int shift = 0; shift < 32; shift += 8)
      sum = sum + (a >> shift & 0xffU) * (((b >> shift & 0xffU) ^ 0x80U) - 0x80U);
    return sum;
  }
};

struct forgetful_tiles : test::amx_model {
  template <int Sums, int A, int B>
  static void tdpbf16ps() {}
};

// Adding a unit takes no more than this. The costs make a plan take int8 wherever it may.
struct stand_in_units {
  static constexpr auto on = cpu::isa_level::portable;
  using of = cpu::packed_type;
  static constexpr std::tuple rows{
      cpu::unit_row<stand_in>{
          {"fp32", on, on, of::f32, 4, 1, 1, {8, 8, 8, 6}, 576, 512, 0, 52, {1e6F}}},
      cpu::unit_row<stand_in, pair_dot>{
          {"bf16", on, on, of::bf16, 4, 2, 2, {8, 8, 8, 6}, 1152, 512, 0, 52, {1e5F}}},
      cpu::unit_row<stand_in, byte_dot>{
          {"int8", on, on, of::int8, 4, 4, 4, {8, 8, 8, 6}, 2304, 512, 1, 0, {1}}}};
};

}  // namespace

TEST_CASE("the pair-packed kernel agrees with doubles") {
  const test::pinned<stand_in, stand_in_units> exec;
  test::try_gemms<lp::bfloat16, lp::bfloat16, float>(exec, 11, 200);
  test::try_gemms<lp::bfloat16, lp::bfloat16, lp::bfloat16>(exec, 16, 200);
  test::try_gemms<lp::float8_e4m3fn, lp::bfloat16, float>(exec, 12, 50);
  test::try_large_gemms<lp::bfloat16, lp::bfloat16, float>(exec, 13);
  test::try_dot_gemms<lp::bfloat16, lp::bfloat16, float>(exec, 19, 20);
  test::try_convs<lp::bfloat16, lp::bfloat16>(exec, 14, 120);
  test::try_convs<lp::bfloat16, float>(exec, 17, 120);
  test::try_large_convs<lp::bfloat16, float>(exec, 15);
  test::try_direct_convs<lp::bfloat16, lp::bfloat16>(exec, 18, 40);
}

TEST_CASE("the int8 kernel agrees with doubles, at any size") {
  const test::pinned<stand_in, stand_in_units> exec;
  test::try_gemms<lp::bfloat16, lp::bfloat16, lp::bfloat16, lp::block_int8>(exec, 21, 100);
  test::try_gemms<lp::float8_e4m3fn, lp::bfloat16, float, lp::block_int8>(exec, 22, 30);
  test::try_large_gemms<lp::bfloat16, lp::bfloat16, float, lp::block_int8>(exec, 23);
  test::try_convs<lp::bfloat16, float, lp::block_int8>(exec, 24, 60);
  test::try_large_convs<lp::bfloat16, float, lp::block_int8>(exec, 25);
}

TEST_CASE("an int8_operand gives the bits of the plain call with an unsigned A, and with tiles") {
  const auto compare = [](const auto& exec) {
    test::random draw(27);
    const auto values = draw.values<lp::bfloat16>(150 * 300);
    const auto a = lp::view(values, 150, 300);
    const auto b = lp::view(values.data(), 300, 139);
    REQUIRE(lp::gemm_takes_int8(exec, a, b));
    using operand = lp::int8_operand<lp::bfloat16, std::remove_cvref_t<decltype(exec)>>;
    operand of_a(lp::gemm_side::a);
    operand of_b(lp::gemm_side::b);
    lp::quantize(exec, a, of_a);
    lp::quantize(exec, b, of_b);
    CHECK((of_a.is_quantized() && of_b.is_quantized()));
    auto plain = test::filled<float>(150 * 139, 0);
    auto found = plain;
    lp::gemm<lp::block_int8>(exec, a, b, lp::view(plain, 150, 139));
    lp::gemm<lp::block_int8>(exec, of_a, of_b, lp::view(found, 150, 139));
    CHECK(found == plain);
  };
  compare(test::pinned<stand_in, stand_in_units>{});
  compare(test::pinned<stand_in, test::tile_units<stand_in, pair_dot>>{});
}

TEST_CASE("the kernel for tile registers agrees with doubles, on a model of AMX") {
  test::try_tile_units<stand_in, pair_dot>();
}

TEST_CASE("only a product whose types suit tiles asks for them, and it works if it is refused") {
  const test::pinned<stand_in, test::tile_units<stand_in, pair_dot>> exec;
  test::random draw(36);
  test::tile_system::requests = 0;
  test::try_gemms<float, float, float>(exec, 37, 20);
  test::try_gemms<float, float, float, test::prepacking>(exec, 38, 10);
  test::try_gemm<float, float, float>(exec, draw, 53, 70, 1201);
  test::try_convs<float, float>(exec, 39, 20);
  CHECK(test::tile_system::requests == 0);

  test::try_gemm<lp::bfloat16, lp::bfloat16, float>(exec, draw, 53, 70, 1201);
  CHECK(test::tile_system::requests > 0);

  test::tile_system::grants = false;
  const int uses = test::amx_model::uses;
  test::try_gemm<lp::bfloat16, lp::bfloat16, float>(exec, draw, 53, 70, 1201);
  test::try_gemm<lp::bfloat16, lp::bfloat16, float, lp::block_int8>(exec, draw, 53, 70, 601);
  test::tile_system::grants = true;
  CHECK(uses > 0);
  CHECK(test::amx_model::uses == uses);
}

TEST_CASE("attention agrees with doubles on pairs of bfloat16, and takes tiles if there are any") {
  test::try_attention_edges<lp::bfloat16>(test::pinned<stand_in, stand_in_units>{});
  const int uses = test::amx_model::uses;
  test::try_attention_edges<lp::bfloat16>(
      test::pinned<stand_in, test::tile_units<stand_in, pair_dot>>{});
  CHECK(test::amx_model::uses > uses);
}

TEST_CASE("tiles that multiply wrongly are noticed") {
  CHECK(cpu::multiplies_tiles_correctly<test::amx_model>());
  CHECK(!cpu::multiplies_tiles_correctly<forgetful_tiles>());
}
