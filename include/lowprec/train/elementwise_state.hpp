// The moments of a rule that treats each weight alone, and the one pass that applies it.
#pragma once

#include <concepts>
#include <cstddef>
#include <string>
#include <utility>
#include <vector>

#include "lowprec/core/state.hpp"
#include "lowprec/train/moments.hpp"
#include "lowprec/train/rule_traits.hpp"
#include "lowprec/train/update_job.hpp"

namespace lowprec::detail {

// Unscales, clips and applies the rule.
template <class Job, class State, class Rule>
struct elementwise_pass {
  Job job;
  const kept_moments<State>* moments;
  work_span work;

  template <bool Stores, class Team, class Take>
  LOWPREC_LANEWISE void for_each_change(const Team& team, index_t item, const Take& take) const {
    run<Stores>(team, work.items[item], take, std::make_integer_sequence<int, Rule::moments>{});
  }

 private:
  static constexpr bool has_blocks = kept_moments<State>::unit > 1;
  static constexpr bool is_float = std::same_as<State, float>;
  static constexpr int slots = moment_slots<Rule>;

  template <bool Stores, class Team, class Take, int... M>
  LOWPREC_LANEWISE void run(const Team& team, work_item chunk, const Take& take,
                            std::integer_sequence<int, M...> /*moments*/) const {
    const auto tensor = job[chunk.tensor];
    const kept_moments<State> kept = moments[chunk.tensor];
    const noise noises[] = {tensor.moment_noise(M)..., tensor.weight_noise};
    each_strip<kept_moments<State>::unit>(
        team, chunk.begin(), chunk.end(tensor.source.size), [&](const auto& part) LOWPREC_INLINE {
          with_sound_weights(tensor.kept, part, [&]() LOWPREC_INLINE {
            step<Stores, typename Team::cursor, M...>(part, tensor, kept, noises, take);
          });
        });
  }

  // The rule runs over a whole strip, and then the roundings do.
  template <bool Stores, class Cursor, int... M, class Strip, class Tensor, class Take>
  LOWPREC_LANEWISE static void step(const Strip& part, const Tensor& tensor,
                                    const kept_moments<State>& kept,
                                    [[maybe_unused]] const noise* noises, const Take& take) {
    using lanes = typename Cursor::lanes;
    const bool has_moments = kept.values != nullptr;
    [[maybe_unused]] const bool stores = Stores && has_moments;
    lanes changes[Strip::registers];
    [[maybe_unused]] lanes held[slots][Strip::registers];
    if constexpr (has_blocks) {
      each_moment(has_moments, [&](int m) LOWPREC_INLINE { kept.load(m, part, held[m]); });
    }
    part.each([&](int i, const Cursor& at) LOWPREC_INLINE {
      lanes moment[slots];
      moment[0] = 0.0F;
      if constexpr (has_blocks) {
        ((moment[M] = has_moments ? held[M][i] : lanes(0.0F)), ...);
      } else {
        ((moment[M] = has_moments ? kept.load(M, at) : lanes(0.0F)), ...);
      }
      changes[i] = apply_rule(tensor.rule, tensor.kept.unchecked(at), tensor.gradient(at), moment,
                              tensor.terms);
      if constexpr (is_float) {
        if (stores) (kept.store(M, at, moment[M], tensor.weight_noise), ...);
      } else {
        ((held[M][i] = moment[M]), ...);
      }
    });
    part.each([&](int i, const Cursor& at) LOWPREC_INLINE {
      // Or memory would stand idle during this stage.
      tensor.prefetch(at);
      (at.prefetch(kept.values, M * kept.stride + prefetched_elements), ...);
      take(tensor, at, tensor.kept.unchecked(at), changes[i]);
      if constexpr (!is_float && !has_blocks) {
        if (stores) (kept.store(M, at, held[M][i], tensor.weight_noise), ...);
      }
    });
    if constexpr (has_blocks) {
      each_moment(stores, [&](int m) LOWPREC_INLINE { kept.store(m, part, held[m], noises[m]); });
    }
  }

  template <class F>
  LOWPREC_LANEWISE static void each_moment(bool is_wanted, const F& f) {
    for (int m = 0; is_wanted && m < Rule::moments; ++m) f(m);
  }
};

// What a rule keeps for a set of tensors. adafactor_state has the same members.
template <class State, class Rule, class Exec>
class elementwise_state {
  using kept = kept_moments<State>;
  using memory = buffer<typename kept::storage, Exec>;

 public:
  explicit elementwise_state(const Exec& exec) : table_(0, exec) {}

  static bool is_needed(const Rule& rule) { return uses_moments(rule); }

  // A tensor's state, which is empty until it is `allocate`d.
  class entry {
   public:
    entry(const tensor_record& tensor, const Exec& exec) : size_(tensor.size), memory_(0, exec) {}

    bool is_allocated() const { return memory_.size() == length(); }
    void allocate() { memory_ = memory(length(), memory_.executor()); }
    void release() { memory_ = memory(0, memory_.executor()); }
    std::size_t bytes() const { return memory_.bytes(); }
    kept moments() { return kept::in(memory_.data(), size_); }

    static bool is_in_file(const state_table& table, const std::string& name) {
      return table.is_in_file(name + "@moment1") || table.is_in_file(name + "@moment1.block8");
    }

    void list_state(state_table& table, const tensor_record& tensor) {
      for (int i = 0; i < Rule::moments; ++i) {
        const std::string name = tensor.name + "@moment" + std::to_string(i + 1);
        table.add(stored(name, i, tensor.shape).or_zeros());
      }
    }

   private:
    index_t length() const { return Rule::moments * kept::stride_for(size_); }

    // The two names tell a load whether it is exact.
    state_entry stored(const std::string& name, int moment, const std::vector<index_t>& shape) {
      const Exec& exec = memory_.executor();
      const kept whole = moments().from(moment, 0);
      if constexpr (std::same_as<State, block8>) {
        return state_entry::converted<bfloat16>(
                   name + ".block8", exec, whole.values, shape,
                   [=](index_t first, index_t count, const bfloat16* source, bfloat16* target) {
                     map(exec, count,
                         moment_transfer_body<kept>{whole.from(0, first), source, target});
                   })
            .or_from(name);
      } else {
        return state_entry::of(name, exec, whole.values, shape).or_from(name + ".block8");
      }
    }

    index_t size_;
    memory memory_;
  };

  // Each of `tensors` has its entry as `state`.
  template <class Tensor>
  void build_tables(std::vector<Tensor>& tensors, launch_order /*order*/) {
    table_ =
        table_of(table_.executor(), tensors, [](Tensor& each) { return each.state.moments(); });
  }

  // Launches what must come before the pass.
  template <class Job>
  void gather(const Job& /*job*/, tensor_run /*run*/) {}

  template <class Job>
  elementwise_pass<Job, State, Rule> pass(const Job& job, tensor_run /*run*/,
                                          work_span chunks) const {
    return {job, table_.data(), chunks};
  }

  std::size_t bytes() const { return table_.bytes(); }

 private:
  buffer<kept, Exec> table_;
};

}  // namespace lowprec::detail
