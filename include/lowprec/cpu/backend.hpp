// The primitives of every host executor.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <cstring>
#include <new>
#include <optional>
#include <string_view>
#include <vector>

#include "lowprec/core/executor.hpp"
#include "lowprec/cpu/attention.hpp"
#include "lowprec/cpu/conv.hpp"
#include "lowprec/cpu/dispatch.hpp"
#include "lowprec/cpu/gemm.hpp"
#include "lowprec/cpu/launch.hpp"
#include "lowprec/cpu/plans.hpp"
#include "lowprec/cpu/prepack.hpp"
#include "lowprec/cpu/product/gemv/low_rank.hpp"
#include "lowprec/cpu/scratch.hpp"

namespace lowprec::detail {
namespace cpu {

struct alignas(line_bytes) cache_line {
  std::byte bytes[line_bytes];
};

template <class Exec, class Dispatch, class Matmul = as_stored>
struct primitives {
  static constexpr bool is_host_memory = true;

  template <class Other>
  using with_matmul = primitives<Exec, Dispatch, Other>;

  // Only on a CPU.
  using dry_run = cpu::dry_run<Dispatch>;
  using low_rank = cpu::low_rank<Dispatch>;
  using prepacking = cpu::prepacking<Dispatch>;
  using int8_operands = cpu::int8_operands<Dispatch>;

  // Executors that return the same name compute the same bits, except in products.
  static std::string_view arithmetic() { return name_of(base_of(native_dispatch::level())); }

  static void* allocate(const Exec& /*exec*/, std::size_t bytes) {
    return std::memset(::operator new(bytes, alignment), 0, bytes);
  }

  static void deallocate(const Exec& /*exec*/, void* memory) {
    ::operator delete(memory, alignment);
  }

  static void copy(const Exec& /*exec*/, void* target, const void* source, std::size_t bytes) {
    if (bytes > 0) std::memcpy(target, source, bytes);
  }

  template <class Kernel>
  static void launch(const Exec& exec, index_t items, index_t item_size, const Kernel& kernel) {
    cpu::launch(thread_pool(exec), items, item_size, select_kernel<Dispatch, Kernel>(), &kernel);
  }

  // f(memory), with `bytes` of this thread's own, whose contents are left over.
  template <class F>
  static void with_scratch(const Exec& /*exec*/, std::size_t bytes, const F& f) {
    const thread_scratch<std::vector<cache_line>> memory;
    memory->resize(std::max(memory->size(), bytes / sizeof(cache_line) + 1));
    f(static_cast<void*>(memory->data()));
  }

  // f(worker, task) for each task, where a worker is one of the executor's threads. Only on a CPU.
  template <class F>
  static void share(const Exec& exec, index_t tasks, const F& f) {
    std::atomic<index_t> workers = 0;
    thread_pool(exec).share(tasks, tasks, [&](task_queue& queue) {
      const index_t worker = workers++;
      for (index_t task = 0; queue.take(task);) f(worker, task);
    });
  }

  template <class Key, class Scratch>
  static void sort(const Exec& /*exec*/, const Key* keys, Key* sorted, index_t count, Key /*limit*/,
                   Scratch& /*scratch*/) {
    std::sort(sorted, std::copy_n(keys, count, sorted));
  }

  // A side is in panels if `prepack` or an `int8_operand` has laid it out.
  template <class A, class B, class C, class Stage>
  static void gemm(const Exec& exec, const A& a, const B& b, const C& c, const Stage& stage,
                   const batch_strides& batch = {}, bool a_in_panels = false,
                   bool b_in_panels = false) {
    if constexpr (is_view<A> && is_view<B>) {
      const bool holds_int8 = std::same_as<Matmul, block_int8> && (a_in_panels || b_in_panels);
      if (small_product work;
          !holds_int8 && prepare_small<Dispatch, Matmul>(a, b, c, stage, batch, b_in_panels, work))
        return run_small(exec, work, a.data(), b.data(), c.data(), stage);
    }
    cpu::gemm<Dispatch, Matmul>(thread_pool(exec), a, b, c, stage, batch, a_in_panels, b_in_panels);
  }

  // Runs one or two independent `gemm_arguments` together if all take int8, and otherwise returns
  // false. Only on a CPU.
  static bool int8_gemms(const Exec& exec, const auto&... products) {
    const auto call = [](const auto& each) {
      gemm_call own =
          call_of<Dispatch, Matmul>(each.a, each.b, each.c, each.stage, {}, false, each.b_is_int8);
      own.work.then = each.then;
      return own;
    };
    gemm_call calls[] = {call(products)...};
    return run_if_int8<Dispatch>(thread_pool(exec), calls);
  }

  // The two halves of `gemm`, for a loop that keeps the plan. Only on a CPU.
  using small_gemm_plan = std::optional<small_product>;

  template <class A, class B, class C, class Stage>
  static small_gemm_plan plan_small_gemm(const A& a, const B& b, const C& c, const Stage& stage) {
    small_product work{};
    return prepare_small<Dispatch, Matmul>(a, b, c, stage, {}, false, work) ? small_gemm_plan(work)
                                                                            : std::nullopt;
  }

  template <class... Arrays>
  static void small_gemm(const Exec& exec, const small_product& work, const Arrays&... arrays) {
    run_small(exec, work, arrays...);
  }

  template <conv_pass Pass, class... Arguments>
  static void conv2d(const Exec& exec, const Arguments&... arguments) {
    conv<Dispatch, Pass, Matmul>(thread_pool(exec), arguments...);
  }

  template <template <class> class Pass, class T>
  static void attention(const Exec& exec, const Pass<T>& pass, buffer<std::byte, Exec>& workspace) {
    const index_t elements = 2 * pass.x.q.size() + pass.x.k.size() + pass.x.v.size();
    const index_t arrays = std::same_as<Pass<T>, attention_backward_pass<T>> ? 2 : 1;
    const profile_part part("attention", {arrays * elements * index_t{sizeof(T)}});
    cpu::attention::run<Dispatch, T>(exec, pass, workspace);
  }

 private:
  static constexpr std::align_val_t alignment{line_bytes};
};

}  // namespace cpu

template <host_executor Exec>
struct backend<Exec> : cpu::primitives<Exec, cpu::native_dispatch> {};

}  // namespace lowprec::detail
