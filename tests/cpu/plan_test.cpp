// Plans, for every CPU's table on any machine.
#include <string>

#include "support/arrays.hpp"

namespace {

namespace planning = lp::detail::cpu;
using level = planning::isa_level;
using method = lp::product_plan::method;

constexpr planning::allowed_units only_fp32{};
constexpr planning::allowed_units any_unit{true, true};
constexpr planning::allowed_units with_int8{true, true, true};

template <class Problem>
lp::product_plan plan_for(level cpu, const Problem& problem, lp::index_t threads = 1) {
  const planning::cpu_table table = planning::table_for(cpu);
  return planning::planner(table, threads).plan(problem);
}

// With B transposed, as a layer's weights are, or not.
planning::gemm_problem gemm_of(lp::index_t m, lp::index_t n, lp::index_t k,
                               planning::allowed_units allowed, bool b_is_k_major = true) {
  constexpr auto array = planning::storage_kind::array;
  return {{{m, k}, {k, 1}, 2, array, true},
          {{n, k}, {b_is_k_major ? k : 1, b_is_k_major ? 1 : n}, 2, array, true},
          1,
          allowed,
          {},
          planning::shared_type::bfloat16};
}

planning::conv_problem conv_of(lp::detail::conv_pass pass, lp::index_t channels,
                               lp::index_t filters, lp::index_t groups = 1) {
  const lp::bfloat16 unread{};
  const auto x = lp::view(&unread, 8, 26, 26, channels);
  const auto w = lp::view(&unread, filters, 3, 3, channels / groups);
  using shape = planning::operand_shape<4>;
  return {pass,
          lp::detail::checked_geometry("conv2d", x, w, {.groups = groups}),
          shape::of(x),
          shape::of(w),
          shape::of(lp::view(&unread, 8, 24, 24, filters)),
          any_unit};
}

}  // namespace

TEST_CASE("a plan takes the cheapest unit that the CPU has and the types allow") {
  const auto unit_of = [](level cpu, planning::allowed_units allowed, lp::index_t side = 256) {
    return std::string(plan_for(cpu, gemm_of(side, 256, 256, allowed)).unit->name);
  };
  CHECK(unit_of(level::portable, any_unit) == "portable fp32");
  CHECK(unit_of(level::neon, any_unit) == "neon fp32");
  CHECK(unit_of(level::avx2, any_unit) == "avx2 int16");
  CHECK(unit_of(level::avx2, any_unit, 31) == "avx2 fp32");
  CHECK(unit_of(level::avx512, any_unit) == "avx512 fp32");
  CHECK(unit_of(level::avx512_vnni, any_unit) == "avx512 int16");
  CHECK(unit_of(level::avx512_bf16, any_unit) == "avx512 bf16");
  CHECK(unit_of(level::avx512_bf16, {.int16 = true}) == "avx512 int16");
  CHECK(unit_of(level::avx512_bf16, only_fp32) == "avx512 fp32");
  CHECK(unit_of(level::amx, any_unit) == "amx bf16");
  CHECK(unit_of(level::neon_mmla, any_unit) == "neon bfmmla");

  CHECK(unit_of(level::avx2, with_int8) == "avx2 int8");
  CHECK(unit_of(level::avx2_vnni, with_int8) == "avx2 int8");
  CHECK(unit_of(level::avx512_bf16, with_int8) == "avx512 int8");
  CHECK(unit_of(level::avx512_bf16, with_int8, 32) == "avx512 bf16");
  CHECK(unit_of(level::neon_dot, with_int8) == "neon sdot");
  CHECK(unit_of(level::neon_mmla, with_int8, 1024) == "neon smmla");
  CHECK(unit_of(level::amx, with_int8) == "amx bf16");
  CHECK(plan_for(level::amx, gemm_of(2048, 2048, 2048, with_int8)).unit->name == "amx int8");
}

TEST_CASE("a plan leaves a bf16 unit alone where it is slower than fp32") {
  const auto unit_of = [](level cpu, planning::vendor maker, lp::index_t rows = 256) {
    const planning::cpu_table table = planning::table_for(cpu, maker);
    return std::string(
        planning::planner(table, 1).plan(gemm_of(rows, 256, 256, {.bf16 = true})).unit->name);
  };
  CHECK(unit_of(level::avx512_bf16, planning::vendor::intel) == "avx512 fp32");
  CHECK(unit_of(level::amx, planning::vendor::intel) == "amx bf16");
  CHECK(unit_of(level::amx, planning::vendor::intel, 1) == "avx512 fp32");
  CHECK(unit_of(level::neon_mmla, planning::vendor::apple) == "neon fp32");
}

TEST_CASE("the gradient of a strided convolution takes a unit that skips its zeros") {
  const lp::bfloat16 unread{};
  const auto x = lp::view(&unread, 32, 28, 28, 256);
  const auto w = lp::view(&unread, 512, 3, 3, 256);
  using shape = planning::operand_shape<4>;
  const planning::conv_problem problem{
      lp::detail::conv_pass::backward_data,
      lp::detail::checked_geometry("conv2d", x, w, {.stride = {2, 2}, .padding = {1, 1}}),
      shape::of(x),
      shape::of(w),
      shape::of(lp::view(&unread, 32, 14, 14, 512)),
      with_int8};
  CHECK(plan_for(level::avx512_bf16, problem).unit->name == "avx512 bf16");
  CHECK(plan_for(level::neon_mmla, problem).unit->name == "neon fp32");
}

TEST_CASE("an int8 plan quantises each operand once") {
  const auto on = [](lp::index_t threads) {
    return plan_for(level::avx512_vnni, gemm_of(1024, 1536, 576, with_int8), threads);
  };
  // A few threads each keep their own rows of A. Many would each repeat those of others.
  CHECK((on(8).algorithm == method::int8_gemm && on(8).shares_b && !on(8).shares_a));
  CHECK((on(8).goes_along_rows && on(8).row_blocks() >= 8));
  CHECK((on(64).shares_a && on(64).shares_b && on(64).tasks() >= 4 * 64));
  for (const auto pass : {lp::detail::conv_pass::forward, lp::detail::conv_pass::backward_data}) {
    planning::conv_problem conv = conv_of(pass, 32, 64);
    conv.allowed = with_int8;
    CHECK(plan_for(level::avx512_bf16, conv).algorithm == method::int8_image);
  }
}

TEST_CASE("an int8_operand decides the unit, and its panels do not follow the other side") {
  for (const lp::index_t rows : {1, 7, 100, 5000}) {
    planning::gemm_problem problem = gemm_of(rows, 80, 60000, with_int8);
    problem.b.storage = planning::storage_kind::int8;
    const lp::product_plan plan = plan_for(level::avx512_bf16, problem, 8);
    CHECK((plan.algorithm == method::int8_gemm && plan.shares_b && plan.nr == 64));
  }
}

TEST_CASE("a plan chooses the algorithm from the shape") {
  const auto gemm = [](auto... sizes) {
    return plan_for(level::avx2, gemm_of(sizes..., only_fp32));
  };
  CHECK(gemm(1, 4096, 4096).algorithm == method::gemv);
  CHECK((gemm(4096, 1, 4096).algorithm == method::gemv && gemm(4096, 1, 4096).swaps_operands));
  CHECK(gemm(8, 4096, 4096).algorithm == method::gemv);
  CHECK(gemm(48, 4096, 256).algorithm == method::packed_gemm);
  CHECK(gemm(16, 16, 16).algorithm == method::small_gemm);
  CHECK(gemm(5000, 16, 8).algorithm == method::small_gemm);
  CHECK((gemm(1, 64, 64).algorithm == method::small_gemv &&
         gemm(300, 2, 200).algorithm == method::small_gemv));
  CHECK((gemm(300, 3, 200).algorithm == method::small_dots &&
         gemm(5, 94, 704).algorithm == method::small_dots));
  CHECK((gemm(17, 4096, 4096).algorithm == method::gemv && !gemm(17, 4096, 4096).decodes_b));
  planning::gemm_problem stored = gemm_of(8, 4096, 4096, any_unit);
  stored.b.storage = planning::storage_kind::fp4_blocks;
  CHECK(plan_for(level::avx512_bf16, stored).decodes_b);
  stored = gemm_of(256, 512, 512, only_fp32);
  stored.b.storage = planning::storage_kind::blocks, stored.b_block_length = 32;
  CHECK(plan_for(level::avx512_bf16, stored).unit->name == "avx512 bf16");
  CHECK(plan_for(level::avx512_vnni, stored).unit->name == "avx512 fp32");
  stored = gemm_of(16, 16, 16, any_unit);
  stored.b.storage = planning::storage_kind::prepacked;
  CHECK(plan_for(level::avx512_bf16, stored).algorithm == method::small_gemm);
  CHECK((gemm(64, 4096, 4096).swaps_operands && !gemm(1024, 1024, 1024).swaps_operands));
  CHECK((gemm(64, 128, 9216).splits == 4 && gemm(1024, 1024, 9216).splits == 1));

  using pass = lp::detail::conv_pass;
  const auto conv = [](auto... shape) { return plan_for(level::avx512_bf16, conv_of(shape...)); };
  CHECK(conv(pass::forward, 32, 64).algorithm == method::packed_gemm);
  CHECK(conv(pass::forward, 32, 32, 32).algorithm == method::depthwise);
  CHECK(conv(pass::backward_data, 8, 64).algorithm == method::col2im);
  CHECK(conv(pass::backward_data, 3, 384).algorithm == method::col2im);
  CHECK(conv(pass::backward_data, 64, 64).algorithm == method::packed_gemm);
  CHECK(conv(pass::backward_weights, 1, 32).algorithm == method::few_channels);
  CHECK(conv(pass::forward, 1, 32).algorithm == method::few_channels);
  for (const pass each : {pass::forward, pass::backward_data, pass::backward_weights}) {
    const lp::product_plan plan = conv(each, 64, 64, 8);
    CHECK((plan.algorithm == method::grouped && plan.unit->name == "avx512 bf16"));
  }
  CHECK(conv(pass::forward, 15, 15, 5).unit->name == "avx512 fp32");  // an odd group has no pairs
  CHECK(conv(pass::forward, 64, 64, 2).algorithm == method::packed_gemm);
  CHECK(conv(pass::forward, 2, 32, 2).unit->name == "avx512 fp32");
}

TEST_CASE(
    "every plan fits the scratch memory, and cuts k in the same way on any number of threads") {
  test::random draw(77);
  const auto size = [&] { return draw.between(1, draw.one_of({20, 600, 40000})); };
  for (int trial = 0; trial < 3000; ++trial) {
    const auto cpu = static_cast<level>(trial % 10);
    const auto problem = gemm_of(size(), size(), size(),
                                 {draw.one_in(2), draw.one_in(2), draw.one_in(2)}, draw.one_in(2));
    const lp::product_plan alone = plan_for(cpu, problem);
    const lp::product_plan plan = plan_for(cpu, problem, draw.one_of({2, 7, 64}));
    INFO(to_string(plan));
    CHECK((plan.unit == alone.unit && plan.algorithm == alone.algorithm &&
           plan.swaps_operands == alone.swaps_operands && plan.kc == alone.kc &&
           plan.nr == alone.nr && plan.k_per_split == alone.k_per_split));
    CHECK((plan.splits * plan.k_per_split >= plan.k && plan.splits <= planning::max_splits));
    CHECK((plan.splits == 1 || plan.m * plan.n <= planning::max_split_sums));
    if (plan.is_gemv()) continue;
    if (plan.algorithm == method::small_gemm) {
      CHECK((plan.unit->dwords_for(plan.kc) * plan.nc <= planning::small_b_dwords &&
             plan.nc <= planning::max_nc));
      CHECK((plan.kc == plan.k || plan.mc * plan.nc <= planning::small_sums));
      continue;
    }
    CHECK((plan.nc <= planning::max_nc && plan.nc % plan.nr == 0 && plan.kc % plan.unit->kr == 0));
    CHECK(plan.kc / plan.unit->kr * plan.nc * planning::dword_bytes <= planning::max_b_block_bytes);
    CHECK((plan.kc >= plan.k_per_split || plan.mc * plan.nc <= planning::max_task_sums));
  }
}

TEST_CASE("a plan prints its choices") {
  CHECK(
      to_string(plan_for(level::avx2, gemm_of(1024, 1024, 2048, any_unit))) ==
      "packed GEMM on avx2 int16; groups 1, m 1024, n 1024, k 2048; mr 6, nr 16, kr 2; mc 384, nc "
      "512, kc 256; split-K 1, threads 1");
}

TEST_CASE("a user can print the plan of a product") {
  const auto a = test::filled<lp::half>(64 * 512, 0);
  auto c = test::filled<float>(64 * 64, 0);
  const lp::product_plan plan =
      lp::gemm_plan(lp::serial{}, lp::view(a, 64, 512), lp::view(a, 512, 64), lp::view(c, 64, 64));
  CHECK(to_string(plan).find("fp32; groups 1, m 64, n 64, k 512;") != std::string::npos);
  CHECK(to_string(lp::gemm_plan(lp::serial{}, lp::view(a.data(), 0, 512), lp::view(a, 512, 64),
                                lp::view(c.data(), 0, 64))) == "nothing to compute");

  const auto x = lp::view(a.data(), 1, 9, 9, 4);
  const auto w = lp::view(a.data(), 6, 2, 2, 4);
  const auto y = lp::view(a.data(), 1, 8, 8, 6);
  CHECK(lp::conv2d_plan(lp::serial{}, x, w, y).k == 16);
  CHECK(lp::conv2d_backward_data_plan(lp::serial{}, y, w, x).k == 24);
  CHECK(lp::conv2d_backward_weights_plan(lp::serial{}, x, y, w).k == 64);
  CHECK_REFUSED("y has shape", lp::conv2d_plan(lp::serial{}, x, w, x));
}
