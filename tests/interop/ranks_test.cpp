// Every rank runs every case, under mpirun. On a GPU they run over MPI and over NCCL.
#define DOCTEST_CONFIG_IMPLEMENT
#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>
#include <optional>
#include <string>
#include <vector>

#include "lowprec/checkpoint.hpp"
#include "lowprec/mpi.hpp"
#include "support/files.hpp"
#include "support/gradients.hpp"
#include "support/training.hpp"

#if defined(TEST_ON_GPU)
#include "cuda/captured.hpp"
#include "lowprec/interop/nccl.cuh"
#endif

namespace {

int own_rank() { return lp::mpi().rank(); }
int rank_count() { return lp::mpi().size(); }

struct over_mpi {
  static lp::mpi ranks() { return lp::mpi(); }
};

#if defined(TEST_ON_GPU)
struct over_nccl {
  static lp::nccl ranks() { return {communicator(), test::exec()}; }

  static ncclComm_t communicator() {
#if defined(__CUDACC__)
    static const ncclComm_t only = [] {
      ncclUniqueId id{};
      ncclGetUniqueId(&id);
      lp::mpi().broadcast(&id, sizeof id);
      ncclComm_t made = nullptr;
      REQUIRE(ncclCommInitRank(&made, rank_count(), id, own_rank()) == ncclSuccess);
      return made;
    }();
    return only;
#else
    return MPI_COMM_WORLD;
#endif
  }
};
#define TRANSPORTS over_mpi, over_nccl
#else
#define TRANSPORTS over_mpi
#endif

bool is_same_on_all_ranks(const std::vector<float>& own) {
  std::vector<float> first = own;
  lp::mpi().broadcast(first.data(), first.size() * sizeof(float));
  return test::same_numbers(own, first);
}

// Least squares over `samples` random rows, with a float offset beside the weights.
template <class P>
struct regression {
  static constexpr std::size_t size = 8300;
  test::one_tensor<P, lp::sgd> run;
  test::vector<float> offset = {0};
  test::vector<float> offset_gradient = {0};

  explicit regression(float start)
      : run(size, start, {.lr = 1e-3F, .momentum = 0.9F}, {.initial = 8}) {
    run.opt.add("offset", lp::view(offset), lp::view(offset_gradient));
  }

  void step(int first_sample, int samples) {
    std::vector<double> mean(size + 1);
    for (int sample = first_sample; sample < first_sample + samples; ++sample) {
      const auto x = test::random(static_cast<unsigned>(sample)).values<float>(size);
      double error = double{offset[0]} - 3;
      for (std::size_t i = 0; i < size; ++i) error += double{x[i]} * double{run.w[i]};
      error *= double{run.opt.loss_scale()} / samples;
      for (std::size_t i = 0; i < size; ++i) mean[i] += error * double{x[i]};
      mean[size] += error;
    }
    for (std::size_t i = 0; i < size; ++i) run.g[i] = typename P::gradient(mean[i]);
    offset_gradient[0] = static_cast<float>(mean[size]);
    run.opt.step({.clip_norm = 50});
  }
};

template <class P, class Over>
void check_against_one_rank(double tolerance) {
  regression<P> alone(0);
  regression<P> shared(static_cast<float>(own_rank()));
  lp::distribute(shared.run.opt, Over::ranks());
  for (int step = 0; step < 6; ++step) {
    alone.step(step * 2 * rank_count(), 2 * rank_count());
    shared.step((step * rank_count() + own_rank()) * 2, 2);
  }
  const auto weights = shared.run.opt.get_weights("w");
  const double moved = test::largest_difference(weights, std::vector<float>(weights.size()));
  CHECK(moved > 1e-3);
  CHECK(test::largest_difference(weights, alone.run.opt.get_weights("w")) < tolerance * moved);
  CHECK(std::abs(shared.offset[0] / alone.offset[0] - 1) < tolerance);
  CHECK(is_same_on_all_ranks(weights));
}

struct nvfp4_policy : lp::mixed_bf16 {
  using matmul = lp::nvfp4;
};

// Each rank has other data, of another size, so each measures other maxima.
template <class P>
struct noisy_replica {
  static constexpr lp::index_t size = 32;
  nn::dropout<P, test::executor> drop{"drop", 0.5F, {}, test::exec()};
  nn::linear<P, test::executor> fc{"fc", size, size, {}, test::exec()};
  lp::optimizer<P, lp::sgd, test::executor> optimizer{{.lr = 0.01F}, {}, test::exec()};

  noisy_replica() { drop.add_to(optimizer), fc.add_to(optimizer); }
  void list_state(lp::state_list& state) { state.add(drop, fc, optimizer); }

  std::vector<float> step(int number) {
    test::random draw(static_cast<unsigned>(number * rank_count() + own_rank()));
    const auto x = draw.values<lp::bfloat16>(size * size, std::ldexp(1.0F, 2 * own_rank()));
    fc.forward(drop.forward(lp::view(x, size, size)));
    fc.backward(lp::view(x, size, size));
    REQUIRE(optimizer.step().applied());
    return optimizer.get_weights("fc.weight");
  }
};

template <class P, class Over>
void check_resuming_from_rank_0() {
  noisy_replica<P> whole;
  lp::distribute(whole.optimizer, Over::ranks());
  whole.step(0), whole.step(1);
  whole.fc.keep_as_stored({nn::product::forward});
  whole.optimizer.freeze("fc.bias");
  lp::distribute(whole.optimizer, Over::ranks());

  noisy_replica<P> resumed;
  if (own_rank() == 0) {
    const test::temporary_file file;
    lp::save(file.path(), whole);
    CHECK(lp::load(file.path(), resumed).is_exact());
  }
  lp::distribute(resumed.optimizer, Over::ranks());
  for (int step = 2; step < 4; ++step) CHECK(whole.step(step) == resumed.step(step));
}

}  // namespace

TEST_CASE_TEMPLATE("ranks draw the dropout mask of their joined batch, unasked", Over, TRANSPORTS) {
  constexpr lp::index_t size = 64;
  const auto ones = test::filled<float>(size * rank_count(), 1);
  const auto mask = [&](lp::index_t rows) {
    nn::dropout<lp::fp32, test::executor> drop("drop", 0.5F, {}, test::exec());
    return test::values_of(drop.forward(lp::view(ones.data(), rows, size)));
  };
  const auto joined = mask(rank_count());
  test::one_tensor<lp::fp32, lp::sgd> run(1, 0, {});
  lp::distribute(run.opt, Over::ranks());
  const auto own = mask(1);
  CHECK(std::equal(own.begin(), own.end(), joined.begin() + own_rank() * size));
}

TEST_CASE_TEMPLATE("rank 0's checkpoint resumes fp8 and NVFP4 bit for bit", Over, TRANSPORTS) {
  check_resuming_from_rank_0<lp::mixed_fp8, Over>();
  check_resuming_from_rank_0<nvfp4_policy, Over>();
}

TEST_CASE_TEMPLATE("a tied share that one rank has lost throws on all", Over, TRANSPORTS) {
  nn::linear<lp::fp32, test::executor> first("first", 1, 1, {}, test::exec());
  nn::linear<lp::fp32, test::executor> second("second", first.weight());
  // Ranks need not agree on a seed.
  nn::dropout<lp::fp32, test::executor> drop("drop", 0.5F, {.seed = own_rank()}, test::exec());
  lp::optimizer<lp::fp32, lp::sgd, test::executor> optimizer({}, {}, test::exec());
  first.add_to(optimizer), second.add_to(optimizer), drop.add_to(optimizer);
  lp::distribute(optimizer, Over::ranks());
  const auto ones = test::filled<float>(1, 1);
  second.forward(first.forward(lp::view(ones, 1, 1)));
  first.backward(second.backward(lp::view(ones, 1, 1)));
  if (own_rank() == 0) second.backward(lp::view(ones, 1, 1));
  CHECK_REFUSED("lacks", optimizer.step());
}

TEST_CASE_TEMPLATE("ranks match one rank with their joined batch, and each other exactly", Over,
                   TRANSPORTS) {
  check_against_one_rank<lp::fp32, Over>(1e-6);
  check_against_one_rank<lp::mixed_fp16, Over>(1e-3);
}

TEST_CASE_TEMPLATE("if one rank overflows, all skip and all back off", Over, TRANSPORTS) {
  test::one_tensor<lp::mixed_fp16, lp::sgd> run(100, 1, {}, {.initial = 8});
  lp::distribute(run.opt, Over::ranks());
  if (own_rank() == rank_count() - 1) run.g[7] = lp::half(test::infinity);
  CHECK(run.opt.step().culprit() == "w");
  CHECK((run.opt.loss_scale() == 4 && run.mean_weight() == 1));
  // A sum in half would overflow.
  CHECK(run.step(65504).grad_norm() == doctest::Approx(10 * 65504 / 4.0));
}

TEST_CASE_TEMPLATE("stochastic updates stay the same, from any seeds and states", Over,
                   TRANSPORTS) {
  test::one_tensor<test::block8_bf16, lp::sgd> run(1000, 1, {.momentum = 0.5F});
  run.opt.seed() = static_cast<std::uint64_t>(own_rank());
  for (int step = own_rank(); step < 2; ++step) run.step(1);
  if (own_rank() == 1) run.opt.no_gradient("w");
  run.step(1);
  lp::distribute(run.opt, Over::ranks());
  for (int step = 0; step < 3; ++step) run.step(static_cast<float>(own_rank() + step));
  CHECK((run.opt.steps() == 6 && run.mean_weight() < 0.995));
  CHECK(is_same_on_all_ranks(run.opt.get_weights("w")));
}

TEST_CASE_TEMPLATE("micro-batches and missing gradients differ between ranks", Over, TRANSPORTS) {
  test::one_tensor<lp::mixed_fp16, lp::sgd> run(3, 1, {.lr = 1}, {.initial = 1});
  lp::distribute(run.opt, Over::ranks());
  const auto ranks = static_cast<float>(rank_count());
  std::ranges::fill(run.g, lp::half(own_rank() == 0 ? ranks : test::nan));
  for (int batch = 0; batch < 4 && own_rank() == 0; ++batch) run.opt.accumulate();
  if (own_rank() != 0) run.opt.no_gradient("w");
  run.opt.step();
  CHECK(run.mean_weight() == -3);

  run.opt.rule().weight_decay = 1;
  run.opt.no_gradient("w");
  run.opt.step();
  CHECK(run.mean_weight() == -3);
}

TEST_CASE_TEMPLATE("ranks that differ all get an error" * doctest::test_suite("several ranks"),
                   Over, TRANSPORTS) {
  test::one_tensor<lp::fp32, lp::sgd> longer(own_rank() == 1 ? 4 : 3, 1, {});
  CHECK_REFUSED(
      "rank 1 has the float tensor 'w' of shape [4] in group 0 where rank 0 has the float tensor "
      "'w' of shape [3]",
      lp::distribute(longer.opt, Over::ranks()));
  test::one_tensor<lp::mixed_fp16, lp::sgd> narrower(3, 1, {});
  CHECK_REFUSED("rank 1 has weights in half where rank 0 has weights in float",
                own_rank() == 1 ? lp::distribute(narrower.opt, Over::ranks())
                                : lp::distribute(longer.opt, Over::ranks()));

  auto w = test::filled<float>(1, 0);
  const auto g = w;
  lp::distribute(narrower.opt, Over::ranks());
  if (own_rank() == 0) narrower.opt.add("extra", lp::view(w), lp::view(g));
  CHECK_REFUSED("rank 0 has added", narrower.step(1));
  CHECK_REFUSED("rank 1 has nothing where rank 0 has the float tensor 'extra'",
                lp::distribute(narrower.opt, Over::ranks()));

  if (own_rank() != 0) narrower.opt.add("extra", lp::view(w), lp::view(g));
  lp::distribute(narrower.opt, Over::ranks());
  CHECK(narrower.step(1).applied());
  narrower.opt.rule().lr = static_cast<float>(own_rank());
  CHECK_REFUSED("rank 1 has lr = 1 where rank 0 has lr = 0", narrower.step(1));
}

TEST_CASE_TEMPLATE("whatever would part the replicas throws on all of them" *
                       doctest::test_suite("several ranks"),
                   Over, TRANSPORTS) {
  using tensor = test::one_tensor<lp::mixed_fp16, lp::sgd>;
  // `on_rank_1` may change a run, or the options of its step.
  const auto refuses = [](const std::string& words, const auto& on_rank_1) {
    tensor run(9000, 1, {.momentum = 0.5F}, {.initial = 8});
    lp::distribute(run.opt, Over::ranks());
    run.step(1);
    lp::step_options options;
    if (own_rank() == 1) on_rank_1(run, options);
    CHECK_REFUSED(words, run.opt.step(options));
    CHECK(run.opt.steps() == 1);
  };
  refuses("rank 1 has 'w' with checksum", [](tensor& run, auto&) { run.w[8999] = lp::half(5); });
  refuses("rank 1 has 'w@master' with checksum",
          [](tensor& run, auto&) { run.opt.reload_weights(); });
  refuses("rank 1 has weight_decay = 0.5",
          [](tensor& run, auto&) { run.opt.rule().weight_decay = 0.5F; });
  refuses("rank 1 has momentum = -1", [](tensor& run, auto&) { run.opt.rule().momentum = -1; });
  refuses("last digits", [](tensor& run, auto&) { run.opt.rule().momentum += 0x1p-24F; });
  refuses("rank 1 has a group with lr_factor = 2",
          [](tensor& run, auto&) { run.opt.group({}).lr_factor = 2; });
  refuses("rank 1 has the seed 1", [](tensor& run, auto&) { run.opt.seed() = 1; });
  refuses("rank 1 has clip_norm = 1", [](tensor&, auto& options) { options.clip_norm = 1; });
  const auto rate = test::filled<float>(1, 2);
  refuses("rank 1 has the learning rate 2",
          [&](tensor& run, auto&) { run.opt.read_lr_from(rate.data()); });
  refuses("changed after the last accumulate", [](tensor& run, auto&) {
    run.opt.accumulate();
    run.g[0] = lp::half(3);
  });

  // The same write on all ranks is none of that, and distribute mends one that is.
  tensor run(1, 0, {.lr = 1}, {.initial = 1});
  lp::distribute(run.opt, Over::ranks());
  run.opt.set_weights("w", {3});
  CHECK(run.step(1).applied());
  if (own_rank() == 0) run.opt.set_weights("w", {5});
  CHECK_REFUSED("call distribute again to give every rank", run.step(1));
  lp::distribute(run.opt, Over::ranks());
  CHECK((run.step(1).applied() && run.mean_weight() == 4));
}

TEST_CASE("ranks compare each of Muon's settings before they step" *
          doctest::test_suite("several ranks")) {
  auto w = test::filled<float>(6, 1);
  const auto g = w;
  lp::optimizer<lp::fp32, lp::muon, test::executor> opt({}, {}, test::exec());
  opt.add("w", lp::view(w.data(), 2, 3), lp::view(g.data(), 2, 3));
  lp::distribute(opt, lp::mpi());
  const auto step_with = [&](const lp::muon& on_rank_1) {
    opt.rule() = own_rank() == 1 ? on_rank_1 : lp::muon{};
    opt.step();
  };
  CHECK_REFUSED("rank 1 has ns_steps = 3", step_with({.ns_steps = 3}));
  CHECK_REFUSED("rank 1 has ns_coefficients[2] = 2",
                step_with({.ns_coefficients = {3.4445F, -4.775F, 2}}));
  CHECK_REFUSED("rank 1 has adjust_lr_fn = 1",
                step_with({.adjust_lr_fn = lp::muon_lr::match_rms_adamw}));
  CHECK(opt.steps() == 0);
}

TEST_CASE_TEMPLATE("all ranks keep the running statistics of rank 0", Over, TRANSPORTS) {
  test::one_tensor<lp::fp32, lp::sgd> run(1, 0, {});
  auto kept = test::filled<float>(5, 0);
  auto proposed = kept;
  run.opt.add_statistics("b", lp::view(kept.data(), 2), lp::view(proposed.data(), 2));
  run.opt.add_statistics("a", lp::view(&kept[2], 3), lp::view(&proposed[2], 3));
  lp::distribute(run.opt, Over::ranks());
  std::iota(proposed.begin(), proposed.end(), static_cast<float>(own_rank()));
  run.step(1);
  CHECK(test::same_numbers(kept, std::vector<float>{0, 1, 2, 3, 4}));
}

#if defined(TEST_ON_GPU)
TEST_CASE("in a graph, replicas that differ all skip the step") {
  const lp::gpu exec(test::stream());
  auto w = test::filled<float>(3, 0);
  const auto g = test::filled<float>(3, 1);
  lp::optimizer<lp::fp32, lp::sgd, lp::gpu> opt({.lr = 1}, {}, exec);
  opt.add("w", lp::view(w), lp::view(g));
  lp::distribute(opt, over_nccl::ranks());
  opt.step();
  std::optional<lp::step_report<lp::gpu>> report;
  const test::captured graph([&] { report = opt.step(); });
  graph.replay();
  CHECK(report->applied());
  if (rank_count() == 1) return;
  if (own_rank() == 1) w[2] = 5;
  graph.replay();
  CHECK(report->culprit() == "replicas that differ");
  CHECK(w[0] == -2);
}
#endif

#if !defined(TEST_ON_GPU)
TEST_CASE("gradients of several buckets are summed in float, and frozen ones stay home") {
  constexpr std::size_t size = (1 << 22) + 1001;
  test::one_tensor<lp::mixed_fp16, lp::sgd> run(size, 0, {.lr = 1}, {.initial = 1});
  auto w = test::filled<lp::half>(size, 1);
  run.opt.add("frozen", lp::view(w), lp::view(run.g), run.opt.add_group({.frozen = true}));
  run.step(0);
  const std::size_t before = run.opt.bytes();
  lp::distribute(run.opt, lp::mpi());
  CHECK(run.opt.bytes() - before < 4 * size);

  // Beside 2048, a sum in half would lose every 1.
  const auto gradient = [](std::size_t i, int rank) {
    return static_cast<float>(rank == 0 ? 2048 + i % 997 * 2 : 1);
  };
  for (std::size_t i = 0; i < size; ++i) run.g[i] = lp::half(gradient(i, own_rank()));
  run.opt.step();
  for (std::size_t i = 0; i < size; ++i) {
    const auto ranks = static_cast<float>(rank_count());
    w[i] = lp::half(-(gradient(i, 0) + ranks - 1) / ranks);
  }
  CHECK(test::same_numbers(run.w, w));
}

TEST_CASE("a message too long for MPI's counts is refused") {
  CHECK_REFUSED("cannot send 2147483648 bytes", lp::mpi().broadcast(nullptr, std::size_t{1} << 31));
}
#endif

#if defined(TEST_ON_GPU) && !defined(__CUDACC__)
TEST_CASE("no allocation lies between the barriers of a collective, nor in a warm step") {
  int barriers = 0;
  std::int64_t at_barrier = 0;
  const std::int64_t& allocator_calls = model::machine().allocator_calls;
  const auto barrier = [&] {
    if (++barriers % 2 == 0) CHECK(allocator_calls == at_barrier);
    at_barrier = allocator_calls;
  };
  test::one_tensor<lp::mixed_bf16, lp::sgd> run(100, 1, {});
  lp::distribute(run.opt, lp::nccl(over_nccl::communicator(), test::exec(), barrier));
  run.step(1);
  const auto [warm, so_far] = std::pair(allocator_calls, barriers);
  if (own_rank() == 1) run.opt.no_gradient("w");
  run.step(1);
  CHECK(allocator_calls == warm);
  CHECK(barriers - so_far ==
        8);  // the ranks' states, the gradients there and back, and who has one
}
#endif

int main(int argc, char** argv) {
  int threading = 0;
  MPI_Init_thread(&argc, &argv, MPI_THREAD_FUNNELED, &threading);
#if defined(__CUDACC__)
  int devices = 0;
  if (cudaGetDeviceCount(&devices) != cudaSuccess || devices < rank_count())
    return MPI_Finalize(), 77;
  cudaSetDevice(own_rank());
#endif
  doctest::Context cases(argc, argv);
  if (rank_count() == 1) cases.addFilter("test-suite-exclude", "several ranks");
  const int status = cases.run();
  MPI_Finalize();
  return status;
}
