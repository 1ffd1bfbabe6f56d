// Data parallelism: replicas of an optimizer that stay the same, bit for bit. They start equal and
// are given equal gradients, so they reach one decision without asking each other.
#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "lowprec/train/optimizer/optimizer.hpp"
#include "lowprec/train/ranks/gradient_exchange.hpp"
#include "lowprec/train/ranks/own_rank.hpp"
#include "lowprec/train/ranks/replica_check.hpp"
#include "lowprec/train/ranks/state_exchange.hpp"
#include "lowprec/train/ranks/transport.hpp"

namespace lowprec {
namespace detail {

// Between all running statistics and one array, which has each committed value and then its
// proposal.
struct pack_statistics_kernel {
  const running_statistic* statistics;
  float* packed;
  bool unpacks;

  template <class Team>
  LOWPREC_LANEWISE void operator()(const Team& team, index_t item) const {
    const running_statistic own = statistics[item];
    team.each_index(2 * own.size, [&](index_t i) LOWPREC_INLINE {
      float& value = i % 2 == 0 ? own.committed[i / 2] : own.proposed[i / 2];
      float& copy = packed[2 * own.offset + i];
      (unpacks ? value : copy) = unpacks ? copy : value;
    });
  }
};

template <class Exec>
class replica final : public step_replicas {
 public:
  // The ranks have agreed on their layout.
  LOWPREC_DETAIL_SETUP replica(optimizer_core<Exec>& owner, const replica_types<Exec>& types,
                               rank_link<Exec> link)
      : owner_(owner),
        types_(types),
        link_(std::move(link)),
        check_(owner, types_, link_),
        host_slots_(owner.tensors.size()),
        narrow_(exchange_for(false)),
        floats_(exchange_for(true)),
        slots_(copied(owner.exec, host_slots_.data(), std::ssize(host_slots_))),
        statistics_(2 * owner.statistics.values(), owner.exec),
        layers_(owner.exec, owner.layer_states.all(), link_.size()),
        claim_(link_.rank()),
        presence_(static_cast<std::size_t>(link_.size()) * owner.tensors.size()) {}

  // As if rank 0 saved a checkpoint and the others loaded it.
  LOWPREC_DETAIL_SETUP void copy_state_from_rank_0() {
    state_table table;
    item_list listed;
    if (link_.rank() == 0) types_.list_state(owner_, table);
    for (const state_entry& entry : table.entries) listed(entry.name);
    const std::vector<std::string> names = item_list::split(link_.all_gather_text(listed.text)[0]);

    std::map<std::string, std::vector<index_t>> unread;
    for (const std::string& name : names) unread[name];
    if (link_.rank() != 0) {
      table.is_loading = true;
      table.look_up = [&](const std::string& name) {
        return unread.contains(name) ? &unread[name] : nullptr;
      };
      types_.list_state(owner_, table);
    }
    for (const state_entry& entry : table.entries) {
      if (!unread.contains(entry.name)) entry.reset();
    }
    for (const std::string& name : names) broadcast(table.entries[table.places.at(name)]);
    table.finish_loading();
    layers_.merge(link_);
    check_.accept_state();
  }

  void check_equal(float clip_norm) override { all_are_present_ = check_.run(clip_norm); }

  // A rank that lacks a gradient sends zeros.
  const gradient_slot* all_reduce() override {
    const auto key_of = [&](const tensor_record& each) {
      return std::pair(owner_.is_frozen(each), each.is_active);
    };
    owner_.for_each_run(key_of, [&](tensor_run run, const tensor_record& first) {
      if (owner_.is_frozen(first)) return;
      types_.exchange[first.is_float ? 1 : 0].copy(
          owner_.exec, owner_.local_gradients(), {slots_.data(), false}, owner_.chunks.of(run),
          types_.loss_scale, first.is_active ? accumulate_mode::copy : accumulate_mode::clear);
    });
    narrow_.reduce(link_);
    floats_.reduce(link_);
    share_statistics();
    layers_.merge(link_);
    if (!all_are_present_) find_present();
    owner_.prepare(false);
    return slots_.data();
  }

  std::size_t bytes() const override {
    return narrow_.bytes() + floats_.bytes() + slots_.bytes() + statistics_.bytes() +
           layers_.bytes();
  }

 private:
  // Also notes in `host_slots_` where the gradient of each of its tensors goes.
  gradient_exchange<Exec> exchange_for(bool is_float) {
    std::vector<const tensor_record*> trained;
    std::vector<index_t> sizes;
    for (const tensor_record* each : owner_.order) {
      if (each->is_float != is_float || owner_.is_frozen(*each)) continue;
      trained.push_back(each);
      sizes.push_back(each->size);
    }
    gradient_exchange<Exec> made(owner_.exec, types_.exchange[is_float ? 1 : 0], sizes,
                                 link_.size());
    for (std::size_t i = 0; i < trained.size(); ++i)
      host_slots_[trained[i]->number] = {made.place(i), sizes[i]};
    return made;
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
      presence_[i] = !link_.can_wait() || owner_.tensors[i % count].is_active;
    }
    if (link_.can_wait()) link_.all_gather_on_host(presence_);
    for (tensor_record& each : owner_.tensors) {
      for (std::size_t i = each.number; i < presence_.size(); i += count) {
        each.is_active = each.is_active || (presence_[i] != 0 && !owner_.is_frozen(each));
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

  optimizer_core<Exec>& owner_;
  replica_types<Exec> types_;
  rank_link<Exec> link_;
  replica_check<Exec> check_;
  std::vector<gradient_slot> host_slots_;
  gradient_exchange<Exec> narrow_;
  gradient_exchange<Exec> floats_;
  buffer<gradient_slot, Exec> slots_;
  buffer<float, Exec> statistics_;
  state_exchange<Exec> layers_;
  rank_claim claim_;
  bool all_are_present_ = true;
  std::vector<std::uint8_t> presence_;  // of each tensor's gradient, rank after rank
};

// Rank 0 may be the only one to have loaded what is frozen, and the layout depends on that.
template <class Exec>
void adopt_loaded_freezing(optimizer_core<Exec>& owner, const rank_link<Exec>& link) {
  std::vector<bool*> flags;
  for (tensor_record& each : owner.tensors) flags.push_back(&each.frozen);
  for (group_settings& each : owner.groups) flags.push_back(&each.frozen);
  std::string own;
  for (const bool* each : flags) own += *each ? 'y' : 'n';
  const std::string first = link.all_gather_text(owner.has_loaded_freezing ? own : "")[0];
  if (first.size() != flags.size()) return;
  for (std::size_t i = 0; i < flags.size(); ++i) *flags[i] = first[i] == 'y';
}

template <class Exec>
void replicate(optimizer_core<Exec>& owner, const replica_types<Exec>& types,
               std::unique_ptr<any_transport> ranks) {
  rank_link<Exec> link(std::move(ranks), owner.exec);
  adopt_loaded_freezing(owner, link);
  check_ranks_agree("distribute", link, describe_layout(owner, types));
  if (owner.has_micro_batches) fail("distribute", "micro-batches are under way; step first");

  for (tensor_record& each : owner.tensors) each.is_active = false;
  owner.prepare(false);
  auto own = std::make_unique<replica<Exec>>(owner, types, std::move(link));
  own->copy_state_from_rank_0();
  owner.has_loaded_freezing = false;
  owner.replicas = std::move(own);
}

}  // namespace detail

/// Makes an optimizer one of several replicas. All ranks call it, once their tensors are added. It
/// throws on all of them if they differ in tensors or policy, and otherwise gives them the weights
/// and the state of rank 0. From then on `step` is collective, and takes the mean of the ranks'
/// gradients.
template <class P, class Rule, class Exec, transport Transport>
void distribute(optimizer<P, Rule, Exec>& replicated, const Transport& ranks) {
  using erased = detail::erased_transport<Transport>;
  auto& owner = detail::optimizer_access::core_of(replicated);
  if constexpr (erased::has_executor) {
    static_assert(!detail::backend<Exec>::is_host_memory,
                  "lowprec: this transport needs an optimizer on lp::gpu");
    if (ranks.executor().stream() != owner.exec.stream()) {
      detail::fail("distribute", "the transport and the optimizer must be on one stream");
    }
  }
  detail::replicate(owner, detail::replica_types<Exec>::of(owner), std::make_unique<erased>(ranks));
}

}  // namespace lowprec
