#include <algorithm>
#include <atomic>
#include <cfenv>
#include <chrono>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <functional>
#include <stdexcept>
#include <string_view>
#include <thread>
#include <vector>

#include "support/arrays.hpp"
#include "support/fresh_threads.hpp"
#include "support/processes.hpp"

namespace {

template <class Matmul = lp::as_stored, class Exec>
std::vector<float> product_on(const Exec& exec, lp::index_t m, lp::index_t n, lp::index_t k) {
  test::random draw(21);
  const auto a = draw.values<lp::bfloat16>(m * k);
  const auto b = draw.values<lp::bfloat16>(k * n);
  auto c = test::filled<float>(m * n, 0);
  lp::gemm<Matmul>(exec, lp::view(a, m, k), lp::view(b, k, n), lp::view(c, m, n));
  return c;
}

}  // namespace

#if defined(_OPENMP)
TEST_CASE("a bound worker is not on its caller's place" * doctest::skip()) {
  const lp::parallel exec{.threads = 2};
  if (omp_get_num_places() < 2) return void(std::puts("skipped: threads cannot be bound apart"));
  const int callers_place = omp_get_place_num();
  const auto caller = std::this_thread::get_id();
  std::atomic<int> workers_place = -1;
  while (workers_place < 0) {
    exec.run(2, [&](int /*part*/) {
      if (std::this_thread::get_id() != caller) workers_place = omp_get_place_num();
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
    });
  }
  CHECK(workers_place != callers_place);
}
#endif

TEST_CASE("a product has the same bits on any number of threads") {
  constexpr lp::index_t shapes[][3] = {
      {150, 130, 300}, {20, 20, 9000}, {2, 900, 700}, {13, 900, 700}, {900, 13, 302}};
  for (const auto& [m, n, k] : shapes) {
    const auto expected = product_on(lp::serial{}, m, n, k);
    CHECK(product_on(lp::parallel{.threads = 2}, m, n, k) == expected);
    CHECK(product_on(lp::parallel{.threads = 5}, m, n, k) == expected);
    CHECK(product_on(test::fresh_threads{3}, m, n, k) == expected);
    CHECK(product_on<lp::block_int16>(lp::parallel{.threads = 5}, m, n, k) ==
          product_on<lp::block_int16>(lp::serial{}, m, n, k));
  }
}

TEST_CASE("a scattered gradient has the same bits on any number of threads") {
  test::random draw(22);
  const auto dy = draw.values<lp::bfloat16>(3 * 50 * 20 * 32);
  const auto w = draw.values<lp::bfloat16>(32 * 3 * 3 * 9);
  const auto gradient_on = [&](const auto& exec) {
    auto dx = test::filled<float>(3 * 50 * 20 * 9, 0);
    lp::conv2d_backward_data(exec, lp::view(dy, 3, 50, 20, 32), lp::view(w, 32, 3, 3, 9),
                             lp::view(dx, 3, 50, 20, 9), {.padding = {1, 1}});
    return dx;
  };
  CHECK(gradient_on(lp::parallel{.threads = 5}) == gradient_on(lp::parallel{.threads = 1}));
}

TEST_CASE("a convolution with few filters has the same bits on any number of threads") {
  for (const lp::index_t channels : {1, 24}) {
    test::random draw(23);
    auto x = draw.values<lp::bfloat16>(3 * 70 * 45 * channels);
    // Panels of mostly zeros may take other kernels.
    for (std::size_t i = 0; i < x.size() / 2; ++i) x[i] = i % 16 == 0 ? x[i] : lp::bfloat16(0);
    const auto w = draw.values<lp::bfloat16>(12 * 5 * 5 * channels);
    const auto dy = draw.values<lp::bfloat16>(3 * 70 * 45 * 12);
    const auto passes_on = [&](const auto& exec) {
      const auto image = lp::view(x, 3, 70, 45, channels);
      auto y = test::filled<float>(3 * 70 * 45 * 12, 0);
      auto dw = test::filled<float>(12 * 5 * 5 * channels, 0);
      lp::conv2d(exec, image, lp::view(w, 12, 5, 5, channels), lp::view(y, 3, 70, 45, 12),
                 {.padding = {2, 2}});
      lp::conv2d_backward_weights(exec, image, lp::view(dy, 3, 70, 45, 12),
                                  lp::view(dw, 12, 5, 5, channels), {.padding = {2, 2}});
      return std::vector{y, dw};
    };
    CHECK(passes_on(lp::parallel{.threads = 5}) == passes_on(lp::parallel{.threads = 1}));
  }
}

TEST_CASE("a convolution in small groups has the same bits on any number of threads") {
  // Depthwise with a last register that is partly empty, and groups of four.
  for (const auto& [channels, size] : {std::pair<lp::index_t, lp::index_t>{99, 1}, {96, 4}}) {
    test::random draw(24);
    const lp::conv2d_options options{
        .stride = {2, 2}, .padding = {2, 2}, .groups = channels / size};
    const auto xs = draw.values<lp::bfloat16>(2 * 40 * 46 * channels);
    const auto ws = draw.values<lp::bfloat16>(channels * 5 * 5 * size);
    const auto dys = draw.values<lp::bfloat16>(2 * 20 * 23 * channels);
    const auto x = lp::view(xs, 2, 40, 46, channels);
    const auto w = lp::view(ws, channels, 5, 5, size);
    const auto dy = lp::view(dys, 2, 20, 23, channels);
    const auto passes_on = [&](const lp::parallel& exec) {
      std::vector results{test::filled<float>(dy.size(), 0), test::filled<float>(x.size(), 0),
                          test::filled<float>(w.size(), 0)};
      const auto like = [&](std::size_t i, const auto& tensor) {
        return lp::array_view<float, 4>(results[i].data(), tensor.shape());
      };
      lp::conv2d(exec, x, w, like(0, dy), options);
      lp::conv2d_backward_data(exec, dy, w, like(1, x), options);
      lp::conv2d_backward_weights(exec, x, dy, like(2, w), options);
      return results;
    };
    CHECK(passes_on({.threads = 5}) == passes_on({.threads = 1}));
  }
}

TEST_CASE("integers are at work wherever the manual says so") {
  const std::string_view set = lp::instruction_set();
  const bool prefers_bf16 = lp::detail::cpu::own_vendor() != lp::detail::cpu::vendor::intel;
  CHECK(
      (product_on<lp::block_int16>(lp::serial{}, 40, 40, 300) !=
       product_on(lp::serial{}, 40, 40, 300)) ==
      (set.starts_with("avx2") || set == "avx512_vnni" || (set == "avx512_bf16" && !prefers_bf16)));
  const lp::index_t side = set == "amx" ? 1024 : 384;
  CHECK((product_on<lp::block_int8>(lp::serial{}, side, side, 256) !=
         product_on<lp::block_int16>(lp::serial{}, side, side, 256)) ==
        (set != "portable" && set != "avx512" && set != "neon"));
}

TEST_CASE("block_int8 has the same bits on any number of threads") {
  // With a short sum, with split sums, with a sum of several passes, and with few rows. The threads
  // decide which operands they share.
  constexpr lp::index_t shapes[][3] = {
      {300, 700, 200}, {200, 200, 4200}, {200, 400, 2400}, {90, 900, 330}};
  for (const auto& [m, n, k] : shapes) {
    const std::vector<float> alone = product_on<lp::block_int8>(lp::serial{}, m, n, k);
    for (const int threads : {2, 5, 19})
      CHECK(product_on<lp::block_int8>(lp::parallel{.threads = threads}, m, n, k) == alone);
  }

  test::random draw(24);
  auto x = draw.values<lp::bfloat16>(2 * 30 * 20 * 32);
  x[5000] = lp::bfloat16(100);
  const auto w = draw.values<lp::bfloat16>(200 * 9 * 32);
  const auto convolved = [&](int threads) {
    auto y = test::filled<float>(2 * 28 * 18 * 200, 0);
    lp::conv2d<lp::block_int8>(lp::parallel{.threads = threads}, lp::view(x, 2, 30, 20, 32),
                               lp::view(w, 200, 3, 3, 32), lp::view(y, 2, 28, 18, 200));
    return y;
  };
  CHECK(convolved(7) == convolved(1));
}

TEST_CASE("the tiles that block_int16 leaves to floats are the same on any number of threads") {
  constexpr lp::index_t channels = 32;
  test::random draw(23);
  auto x = draw.values<lp::half>(5 * 21 * 21 * channels);
  auto w = draw.values<lp::half>(96 * 3 * 3 * channels);
  // A few pixels have an outlier in a channel that half of the filters hardly read.
  for (std::size_t i = 0; i < x.size(); i += 301 * channels) x[i] = lp::half(3000);
  for (std::size_t i = 0; i < w.size() / 2; i += channels) w[i] /= lp::half(3000);
  const auto convolved = [&]<class Matmul>(Matmul, int threads) {
    auto y = test::filled<lp::half>(5 * 21 * 21 * 96, 0);
    lp::conv2d<Matmul>(lp::parallel{.threads = threads}, lp::view(x, 5, 21, 21, channels),
                       lp::view(w, 96, 3, 3, channels), lp::view(y, 5, 21, 21, 96),
                       {.padding = {1, 1}});
    return y;
  };
  const auto expected = convolved(lp::block_int16{}, 1);
  for (const int threads : {2, 7})
    CHECK(test::same_numbers(convolved(lp::block_int16{}, threads), expected));

  const auto exact = convolved(lp::as_stored{}, 1);
  float worst = 0;
  for (std::size_t i = 0; i < exact.size(); ++i) {
    if (i % 96 < 48) worst = std::max(worst, std::abs(float{expected[i]} - float{exact[i]}));
  }
  CHECK(worst < 0.05F);
}

TEST_CASE("a fork of a process that has multiplied on threads can multiply") {
  const lp::parallel threads{.threads = 3};
  const auto expected = product_on(threads, 150, 130, 300);
  CHECK(test::succeeds_in_child([&] { return product_on(threads, 150, 130, 300) == expected; }));
}

TEST_CASE("lp::parallel has as many threads as it says, also for a call from within its work") {
  const auto expected = product_on(lp::serial{}, 150, 130, 300);
  for (const lp::parallel threads : {lp::parallel{.threads = 2}, lp::parallel{.threads = 4}}) {
    std::atomic<int> right = 0;
    test::on_every_thread(threads,
                          [&] { right += product_on(threads, 150, 130, 300) == expected ? 1 : 0; });
    CHECK(right == threads.concurrency());
  }
}

#if defined(_OPENMP)
TEST_CASE("lp::parallel follows OpenMP's number of threads, and starts none inside a region") {
  const int before = omp_get_max_threads();
  omp_set_num_threads(3);
  CHECK(lp::parallel{}.concurrency() == 3);
  omp_set_num_threads(before);

  std::atomic<int> on_own_thread = 0;
  std::atomic<int> callers = 0;
#pragma omp parallel num_threads(2)
  {
    const auto caller = std::this_thread::get_id();
    ++callers;
    lp::parallel{.threads = 3}.run(3, [&](int /*worker*/) {
      std::this_thread::yield();
      on_own_thread += std::this_thread::get_id() == caller ? 1 : 0;
    });
  }
  CHECK(on_own_thread == 3 * callers);
}
#endif

TEST_CASE("workers take each task once, whichever of them are there") {
  using namespace lp::detail::cpu;
  for (const dealing order : {dealing::in_order, dealing::by_worker}) {
    for (const int workers : {2, 7, 17, 64, 300}) {
      for (const int present : {1, 2, workers}) {
        std::vector<int> takes(1001);
        task_piles piles(std::ssize(takes), workers, order);
        std::vector<task_piles::queue> queues;
        queues.reserve(static_cast<std::size_t>(workers));
        for (int i = 0; i < workers; ++i) queues.emplace_back(piles, i);
        const auto take = [&](task_queue& queue) {
          lp::index_t task = 0;
          return queue.take(task) && ++takes.at(static_cast<std::size_t>(task)) > 0;
        };
        for (int turn = 0; turn < 2002; ++turn)
          take(queues[static_cast<std::size_t>(turn % present)]);
        // Those who come late find work only if there are more piles than a worker visits.
        int late = 0;
        for (task_queue& queue : queues) {
          while (take(queue)) ++late;
        }
        CHECK((late == 0 || (workers > 16 && present < workers)));
        CHECK(takes == std::vector(takes.size(), 1));
      }
    }
  }
}

TEST_CASE("a launch's tasks cover its items in order, and shrink within each share") {
  for (const int threads : {1, 2, 5, 64}) {
    for (const lp::index_t items : {1, 2, 63, 1024, 100003}) {
      for (const lp::index_t item_size : {0, 576, 9000, 1 << 30}) {
        const lp::detail::cpu::launch_plan plan(items, item_size, threads);
        lp::index_t covered = 0;
        bool is_sound = plan.workers <= threads;
        for (lp::index_t worker = 0; worker < plan.workers; ++worker) {
          for (lp::index_t round = 0, longest = items; round < plan.rounds; ++round) {
            const lp::index_t size = plan.start(worker, round + 1) - covered;
            is_sound =
                is_sound && plan.start(worker, round) == covered && size > 0 && size <= longest;
            covered += size, longest = size + 1;  // Rounding may add one.
          }
        }
        CHECK((is_sound && covered == items));
      }
    }
  }
  const lp::detail::cpu::launch_plan plan(1024, 576, 2);
  CHECK(plan.start(1, 0) == 512);
  CHECK(plan.start(1, plan.rounds - 1) >= 1020);
}

TEST_CASE("an executor that does not run its workers is refused") {
  struct idle_threads {
    static int concurrency() { return 2; }
    static void run(int /*workers*/, const std::function<void(int)>& /*work*/) {}
  };
  CHECK_REFUSED("returned after 0 calls", product_on(idle_threads{}, 150, 130, 300));
  struct unnumbered_threads : idle_threads {
    static void run(int workers, const std::function<void(int)>& work) {
      for (int i = 0; i < workers; ++i) work(0);
    }
  };
  CHECK_REFUSED("another number", product_on(unnumbered_threads{}, 150, 130, 300));
}

TEST_CASE("a functor that threads share cannot draw fresh noise, which no seed would repeat") {
  auto values = test::filled<float>(100000, 0.1F);
  const auto round = [](float x) { return lp::cast<lp::half>(x, lp::stochastic{.seed = 7}); };
  CHECK_REFUSED("cast: lp::stochastic needs a step or an index",
                lp::transform(test::fresh_threads{2}, round, lp::view(values), lp::view(values)));
}

TEST_CASE("a product leaves the caller's subnormals alone") {
  product_on(lp::serial{}, 40, 40, 40);
  const volatile float tiny = 0x1p-140F;
  CHECK(lp::lane::to_bits(tiny * 2) == 1U << 10U);
}

TEST_CASE("workers compute in the caller's floating-point mode") {
  const auto nearest = product_on(lp::serial{}, 20, 20, 9000);
  std::fesetround(FE_UPWARD);
  const auto upward = product_on(lp::serial{}, 20, 20, 9000);
  const auto on_workers = product_on(test::fresh_threads{3}, 20, 20, 9000);
  std::fesetround(FE_TONEAREST);
  CHECK(upward != nearest);
  CHECK(on_workers == upward);
}

TEST_CASE("an exception from a functor on a worker reaches the caller") {
  auto values = test::filled<float>(100000, 1);
  values[77777] = -1;
  const auto refuse_negative = [](float x) {
    return x < 0 ? throw std::domain_error("negative") : x;
  };
  CHECK_THROWS_AS(lp::transform(lp::parallel{.threads = 3}, refuse_negative, lp::view(values),
                                lp::view(values)),
                  std::domain_error);
}

TEST_CASE("a wrong number of threads is refused") {
  CHECK_REFUSED("threads must be from 0", product_on(lp::parallel{.threads = -1}, 2, 2, 2));
}

TEST_CASE("LOWPREC_ISA caps the instruction set") {
  namespace cpu = lp::detail::cpu;
  const char* cap = std::getenv("LOWPREC_ISA");  // NOLINT(concurrency-mt-unsafe)
  std::string_view expected;
  for (const std::string_view& name : cpu::isa_names) {
    const auto level = static_cast<cpu::isa_level>(&name - cpu::isa_names);
    if (cpu::is_compiled(cpu::base_of(level)) && cpu::supports(level)) expected = name;
    if (cap != nullptr && name == cap) break;
  }
  CHECK(lp::instruction_set() ==
        (expected == "portable" && cpu::supports(cpu::isa_level::neon) ? "neon" : expected));
}

TEST_CASE("a destructor can multiply after its thread's scratch and workers have gone") {
  struct last_words {
    std::vector<float>* product;
    // NOLINTNEXTLINE(bugprone-exception-escape): a refusal should end the test
    ~last_words() { *product = product_on(lp::parallel{.threads = 2}, 150, 130, 300); }
  };
  std::vector<float> first;
  std::vector<float> last;
  std::thread([&] {
    thread_local const last_words outlives_the_scratch{&last};
    first = product_on(lp::parallel{.threads = 2}, 150, 130, 300);
  }).join();
  CHECK(last == first);
}
