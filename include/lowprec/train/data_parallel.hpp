// Data parallelism: replicas of an optimizer that stay the same, bit for bit. They start equal and
// are given equal gradients, so they reach one verdict without asking each other.
#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "lowprec/train/gradient_exchange.hpp"
#include "lowprec/train/optimizer.hpp"
#include "lowprec/train/replica_check.hpp"
#include "lowprec/train/transport.hpp"

namespace lowprec {
namespace detail {

// Between all running statistics and one array, which has each kept value and then its proposal.
struct pack_statistics_kernel {
  const running_statistic* statistics;
  float* packed;
  bool unpacks;

  template <class Team>
  LOWPREC_LANEWISE void operator()(const Team& team, index_t item) const {
    const running_statistic own = statistics[item];
    team.each_index(2 * own.size, [&](index_t i) LOWPREC_INLINE {
      float& value = (i % 2 == 0 ? own.kept : own.proposed)[i / 2];
      float& copy = packed[2 * own.offset + i];
      (unpacks ? value : copy) = unpacks ? copy : value;
    });
  }
};

template <class P, class Rule, class Exec, class Transport>
class replica final : public step_replicas {
  using link = rank_link<Transport, Exec>;

 public:
  // The ranks have agreed on their layout.
  replica(stepper<P, Rule, Exec>& owner, const link& ranks)
      : owner_(owner),
        link_(ranks),
        check_(owner, link_),
        narrow_(owner.exec, owner.narrow.order(), ranks.size(), travels()),
        floats_(owner.exec, owner.floats.order(), ranks.size(), travels()),
        statistics_(2 * owner.statistics.values(), owner.exec),
        presence_(static_cast<std::size_t>(ranks.size()) * owner.tensors.size()) {}

  // As if rank 0 saved a checkpoint and the others loaded it.
  void copy_state_from_rank_0() {
    state_table table;
    item_list listed;
    if (link_.rank() == 0) owner_.list_state(table);
    for (const state_entry& entry : table.entries) listed(entry.name);
    const std::vector<std::string> names = item_list::split(link_.all_gather_text(listed.text)[0]);

    std::map<std::string, std::vector<index_t>> unread;
    for (const std::string& name : names) unread[name];
    if (link_.rank() != 0) {
      table.is_loading = true;
      table.look_up = [&](const std::string& name) {
        return unread.contains(name) ? &unread[name] : nullptr;
      };
      owner_.list_state(table);
    }
    for (const state_entry& entry : table.entries) {
      if (!unread.contains(entry.name)) entry.reset();
    }
    for (const std::string& name : names) broadcast(table.entries[table.places.at(name)]);
    table.finish_loading();
    check_.accept_state();
  }

  void check_equal(float clip_norm) override { all_are_present_ = check_.run(clip_norm); }

  void exchange() override {
    for_each_set([&](auto& set, auto& wire) {
      using gradient = typename std::remove_reference_t<decltype(set)>::gradient;
      set.template carry_gradients<gradient>(
          owner_.has_micro_batches, {wire.slots(), false}, 1, owner_.scaler->scale(),
          [&](const tensor_record& each) {
            const carry mode = each.takes_part ? carry::copy : carry::clear;
            return owner_.is_frozen(each) ? std::nullopt : std::optional(mode);
          });
      wire.average(link_);
    });
    share_statistics();
    if (!all_are_present_) find_present();
    owner_.prepare(false);
    for_each_set([](auto& set, auto& wire) { set.detour(wire.slots()); });
  }

  std::size_t bytes() const override {
    return narrow_.bytes() + floats_.bytes() + statistics_.bytes();
  }

 private:
  auto travels() const {
    return [this](const tensor_record& each) { return !owner_.is_frozen(each); };
  }

  template <class F>
  void for_each_set(const F& f) {
    if constexpr (stepper<P, Rule, Exec>::has_narrow_tensors) f(owner_.narrow, narrow_);
    f(owner_.floats, floats_);
  }

  // Each rank has measured its own batch. Those of rank 0 hold, as in PyTorch's DDP.
  void share_statistics() {
    if (statistics_.size() == 0) return;
    const auto move = [&](bool unpacks) {
      owner_.statistics.launch_over([&](const running_statistic* table) {
        return pack_statistics_kernel{table, statistics_.data(), unpacks};
      });
    };
    move(false);
    link_.broadcast(statistics_.data(), statistics_.size());
    move(true);
  }

  // A tensor takes part if any rank has its gradient. In a CUDA graph, all do.
  void find_present() {
    const std::size_t count = owner_.tensors.size();
    for (std::size_t i = 0; i < presence_.size(); ++i) {
      presence_[i] = !link_.can_wait() || owner_.tensors[i % count].takes_part;
    }
    if (link_.can_wait()) link_.all_gather_on_host(presence_);
    for (tensor_record& each : owner_.tensors) {
      for (std::size_t i = each.number; i < presence_.size(); i += count) {
        each.takes_part = each.takes_part || (presence_[i] != 0 && !owner_.is_frozen(each));
      }
    }
  }

  void broadcast(const state_entry& entry) const {
    state_entry::for_each_piece(entry.size(), [&](index_t first, index_t count) {
      std::vector<std::byte> piece(static_cast<std::size_t>(count * entry.kind.bytes));
      if (link_.rank() == 0) entry.read(first, count, piece.data());
      link_.broadcast_on_host(piece);
      if (link_.rank() != 0) entry.write(first, count, piece.data());
    });
  }

  stepper<P, Rule, Exec>& owner_;
  link link_;
  replica_check<P, Rule, Exec, link> check_;
  gradient_exchange<typename P::gradient, Exec> narrow_;
  gradient_exchange<float, Exec> floats_;
  buffer<float, Exec> statistics_;
  bool all_are_present_ = true;
  std::vector<std::uint8_t> presence_;  // of each tensor's gradient, rank after rank
};

}  // namespace detail

/// Makes an optimizer one of several replicas. All ranks call it, once their tensors are added. It
/// throws on all of them if they differ in tensors or policy, and otherwise gives them the weights
/// and the state of rank 0. From then on `step` is collective, and takes the mean of the ranks'
/// gradients.
template <class P, class Rule, class Exec, transport Transport>
void distribute(optimizer<P, Rule, Exec>& replicated, const Transport& ranks) {
  using replica = detail::replica<P, Rule, Exec, Transport>;
  auto& owner = detail::optimizer_access::stepper_of(replicated);
  const detail::rank_link link(ranks, owner.exec);
  if constexpr (!decltype(link)::is_on_host) {
    static_assert(!detail::backend<Exec>::is_host_memory,
                  "lowprec: this transport needs an optimizer on lp::gpu");
    if (ranks.executor().stream() != owner.exec.stream()) {
      detail::fail("distribute", "the transport and the optimizer must be on one stream");
    }
  }
  detail::check_ranks_agree("distribute", link, detail::describe_layout(owner));
  if (owner.has_micro_batches)
    detail::fail("distribute", "micro-batches are under way; step first");

  for (detail::tensor_record& each : owner.tensors) each.takes_part = false;
  owner.prepare(false);
  auto own = std::make_unique<replica>(owner, link);
  own->copy_state_from_rank_0();
  owner.replicas = std::move(own);
}

}  // namespace lowprec
