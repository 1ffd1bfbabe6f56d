// What the host keeps between calls: scratch memory, plans and answers. Only the model can see
// them.
#include <cstdint>
#include <optional>
#include <set>
#include <string>
#include <thread>
#include <vector>

#include "cuda/aligned.hpp"
#include "cuda/captured.hpp"
#include "cuda/counted.hpp"
#include "lowprec/core/pass_memory.hpp"

namespace {

// Just large enough for cuBLASLt, which on the model always wants a workspace.
class library_product {
 public:
  explicit library_product(lp::index_t depth = 1024) : depth_(depth) {}

  // Returns the workspace that it was given.
  const void* start(const lp::gpu& exec) {
    CHECK(test::products_on_cublaslt([&] {
            lp::gemm(exec, lp::view(ones_, 64, depth_), lp::view(ones_, depth_, 64),
                     lp::view(sums_, 64, 64));
          }) == 1);
    return model::machine().library_workspace;
  }

  bool has_finished() const { return sums_.back() == static_cast<float>(depth_); }

 private:
  lp::index_t depth_;
  test::vector<float> ones_ = test::filled<float>(64 * depth_, 1);
  test::vector<float> sums_ = test::filled<float>(64 * 64, 0);
};

// Freeing a buffer also frees spare scratch memory.
std::int64_t allocations_after_a_free() {
  CHECK(lp::buffer<float, lp::gpu>(1).size() == 1);
  return model::machine().live_allocations;
}

// Streams then stay busy until somebody waits, with nothing to compute.
void keep_busy(cudaStream_t stream) {
  model::enqueue(stream, [] {});
}

}  // namespace

TEST_CASE("short-lived streams and threads share one block of scratch memory and one handle") {
  library_product product;
  const lp::detail::scoped_value counting(model::machine().only_counts, true);
  product.start(lp::gpu());
  allocations_after_a_free();
  std::vector<test::own_stream> streams(20);
  const test::counted all([&] {
    for (const auto& each : streams) product.start(lp::gpu(each.get()));
    for (int i = 0; i < 20; ++i)
      std::thread([&] { product.start(lp::gpu(test::own_stream().get())); }).join();
  });
  CHECK(all.calls["cudaMalloc"] == 0);
  CHECK(all.calls["cublasLtCreate"] == 0);
}

TEST_CASE("one executor's threads wait for each other's scratch, even if they get the same id") {
  library_product product;
  const lp::detail::scoped_value counting(model::machine().only_counts, true);
  const lp::gpu exec;
  const test::counted all([&] {
    for (int i = 0; i < 3; ++i) std::thread([&] { product.start(exec); }).join();
  });
  CHECK(all.calls["cudaStreamWaitEvent"] == 3);
}

TEST_CASE("after a reset, a new executor uses no handle and no memory of the old context") {
  library_product product;
  const lp::detail::scoped_value counting(model::machine().only_counts, true);
  const void* const before = product.start(lp::gpu());
  const lp::detail::scoped_value as_it_was(model::machine().resets, model::machine().resets);
  CUDA_CALL(cudaDeviceReset());
  const test::counted all([&] { CHECK(product.start(lp::gpu()) != before); });
  CHECK(all.calls["cublasLtCreate"] == 1);
}

TEST_CASE("a short product takes no algorithm whose workspace is only a counter to clear") {
  const lp::detail::scoped_value wanted(model::machine().wanted_workspace_bytes, std::size_t{4});
  library_product product(1112);  // a shape of its own, since plans are kept
  const lp::gpu exec;
  CHECK(product.start(exec) == nullptr);
  exec.wait();
  CHECK(product.has_finished());
}

TEST_CASE("busy streams have scratch memory of their own, up to a limit, and then take turns") {
  library_product product;
  const auto start_without_computing = [&](cudaStream_t stream) {
    keep_busy(stream);
    const lp::detail::scoped_value counting(model::machine().only_counts, true);
    return product.start(lp::gpu(stream));
  };
  start_without_computing(nullptr);
  const std::int64_t before = allocations_after_a_free();

  std::vector<test::own_stream> streams(9);
  bool first_has_run = false;
  model::enqueue(streams[0].get(), [&] { first_has_run = true; });
  std::vector<const void*> given;
  given.reserve(streams.size());
  for (const auto& each : streams) given.push_back(start_without_computing(each.get()));
  CHECK(std::set(given.begin(), given.end()).size() == 8);
  CHECK(given[8] == given[0]);
  lp::gpu(streams[8].get()).wait();
  CHECK(first_has_run);
  CHECK(allocations_after_a_free() == before);
}

TEST_CASE("a stream that gets a destroyed one's address waits before it uses that one's scratch") {
  library_product first;
  library_product second;
  std::optional<test::own_stream> stream(std::in_place);
  const lp::gpu stale(stream->get());
  const void* const workspace = first.start(stale);
  stream.emplace();
  const lp::gpu fresh(stream->get());
  REQUIRE(fresh.stream() == stale.stream());
  REQUIRE(second.start(fresh) == workspace);
  CHECK_FALSE(first.has_finished());
  fresh.wait();
  CHECK((first.has_finished() && second.has_finished()));
}

TEST_CASE("a graph keeps scratch memory of its own for as long as it lives") {
  library_product product;
  library_product other;
  const void* const eager = other.start(lp::gpu(test::stream()));
  const std::int64_t before = allocations_after_a_free();
  {
    std::set<const void*> given = {eager};
    const auto twice = [&] {
      for (int i = 0; i < 2; ++i) given.insert(product.start(lp::gpu(test::stream())));
    };
    const test::captured graph(twice);
    const test::captured another(twice);
    CHECK(given.size() == 3);
    CHECK(allocations_after_a_free() == before + 2);
    graph.replay();
    test::exec().wait();
    CHECK(product.has_finished());
  }
  CHECK(allocations_after_a_free() == before);
}

TEST_CASE("cuBLASLt is asked once about each shape and size of workspace, but not all are kept") {
  library_product product(1032);
  auto memory = test::filled<float>(100, 0);
  const lp::detail::scoped_value counting(model::machine().only_counts, true);
  const auto questions = [&](const lp::gpu& exec) {
    return test::counted([&] { product.start(exec); }).calls["cublasLtMatmulAlgoGetHeuristic"];
  };
  CHECK(questions(lp::gpu()) == 1);
  CHECK(questions(lp::gpu(test::stream())) == 0);
  CHECK(questions(lp::gpu(test::stream(), lp::view(memory))) == 1);

  lp::buffer<float, lp::gpu> large(1 << 24);
  for (lp::index_t depth = 2048; depth < 2048 + 4 * 4096; depth += 4) {
    lp::gemm(lp::gpu(), lp::view(large.data(), 64, depth), lp::view(large.data(), depth, 64),
             lp::view(large.data() + (1 << 23), 64, 64));
  }
  CHECK(questions(lp::gpu()) == 1);
}

TEST_CASE("CUDA is not asked about our memory, and each time about another's") {
  const lp::gpu exec(test::stream());
  lp::buffer<float, lp::gpu> ours(4, exec);
  const auto place = lp::view(ours);
  CHECK(test::counted([&] { lp::fill(exec, place, 1); }).calls["cudaPointerGetAttributes"] == 0);
  CHECK_REFUSED("cannot reach", lp::fill(exec, lp::view(place.data(), 5), 1));
  ours = lp::buffer<float, lp::gpu>(0, exec);
  CHECK_REFUSED("cannot reach", lp::fill(exec, place, 1));

  // The same address is then the user's, on this device and next on the other.
  for (const int device : {0, 1}) {
    const lp::detail::cuda::device_scope scope(device);
    float* theirs = nullptr;
    CUDA_CALL(cudaMalloc(&theirs, 4 * sizeof(float)));
    REQUIRE(theirs == place.data());
    const std::string said = test::error_of([&] { lp::fill(exec, place, 1); });
    CHECK((said.find("cannot reach") != std::string::npos) == (device == 1));
    CUDA_CALL(cudaFree(theirs));
  }
}

namespace {

struct idle_kernel {
  static constexpr int max_threads = 32;
  void operator()() const {}
};

}  // namespace

TEST_CASE("a kernel's shared memory is raised once on each device, and again if it needs more") {
  for (const int device : {0, 1}) {
    const lp::detail::cuda::device_scope scope(device);
    const auto raises = [](int kib) {
      const lp::detail::cuda::context on(nullptr);
      return test::counted([&] { on.launch(1, 32, kib << 10, idle_kernel{}); })
          .calls["cudaFuncSetAttribute"];
    };
    CHECK(std::vector{raises(48), raises(60), raises(60), raises(90), raises(60), raises(90)} ==
          std::vector<std::int64_t>{0, 1, 0, 1, 0, 0});
  }
}
