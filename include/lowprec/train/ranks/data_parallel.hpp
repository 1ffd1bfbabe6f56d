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

template <class Exec>
class replica final : public step_replicas {
 public:
  // The caller has checked that all ranks have the same tensors.
  LOWPREC_DETAIL_SETUP replica(optimizer_core<Exec>& owner, const replica_types<Exec>& types,
                               rank_link<Exec> link)
      : owner_(owner),
        types_(types),
        link_(std::move(link)),
        check_(owner, types_, link_),
        exchanges_{exchange_for(false), exchange_for(true)},
        slots_(table_of(owner.exec, owner.tensors, [&](auto& each) { return slot_of(each); })),
        layers_(owner, link_.size()),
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
    for (gradient_exchange<Exec>& each : exchanges_) each.reduce(link_);
    layers_.merge(link_);
    if (!all_are_present_) find_present();
    owner_.prepare(false);
    return slots_.data();
  }

  std::size_t bytes() const override {
    return exchanges_[0].bytes() + exchanges_[1].bytes() + slots_.bytes() + layers_.bytes();
  }

 private:
  index_t sent_size(const tensor_record& each) const {
    return owner_.is_frozen(each) ? 0 : each.size;
  }

  gradient_exchange<Exec> exchange_for(bool is_float) const {
    std::vector<index_t> sizes(owner_.tensors.size());
    for (const tensor_record& each : owner_.tensors)
      sizes[each.number] = each.is_float == is_float ? sent_size(each) : 0;
    return {owner_.exec, types_.exchange[is_float ? 1 : 0], sizes, link_.size()};
  }

  gradient_slot slot_of(const tensor_record& each) {
    return {exchanges_[each.is_float ? 1 : 0].place(each.number), sent_size(each)};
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
  gradient_exchange<Exec> exchanges_[2];  // for the policy's gradient type, and for float
  buffer<gradient_slot, Exec> slots_;
  state_exchange<Exec> layers_;
  rank_claim claim_;
  bool all_are_present_ = true;
  std::vector<std::uint8_t> presence_;  // of each tensor's gradient, rank after rank
};

// A checkpoint says which tensors are frozen, and rank 0 may be the only rank that loaded one.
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
  check_ranks_agree(
      "distribute", link, describe_layout(owner, types),
      "every rank needs the same tensors in the same order, and the same groups, policy and rule");
  if (owner.has_micro_batches)
    fail("distribute", "the optimizer has accumulated micro-batches; call step first");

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
                  "lowprec: a transport on a CUDA stream needs an optimizer on lp::gpu; on a CPU, "
                  "use lp::mpi");
    if (ranks.executor().stream() != owner.exec.stream())
      detail::fail("distribute", "the transport and the optimizer must use the same CUDA stream");
  }
  detail::replicate(owner, detail::replica_types<Exec>::of(owner), std::make_unique<erased>(ranks));
}

}  // namespace lowprec
