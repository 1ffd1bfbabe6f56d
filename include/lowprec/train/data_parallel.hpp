// Data parallelism: replicas of an optimizer that stay the same, bit for bit. They start equal and
// are given equal gradients, so they reach one verdict without asking each other.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "lowprec/train/gradient_exchange.hpp"
#include "lowprec/train/optimizer.hpp"
#include "lowprec/train/transport.hpp"

namespace lowprec {
namespace detail {

// Lists travel as one text, with a zero after each item.
inline std::vector<std::string> items_of(const std::string& text) {
  std::vector<std::string> items(1);
  for (const char letter : text)
    letter == '\0' ? (void)items.emplace_back() : items.back().push_back(letter);
  items.pop_back();
  return items;
}

// Every rank finds the same first difference, so all of them throw.
inline void check_ranks_agree(const std::vector<std::string>& descriptions) {
  const std::vector<std::string> first = items_of(descriptions[0]);
  for (std::size_t rank = 1; rank < descriptions.size(); ++rank) {
    const std::vector<std::string> other = items_of(descriptions[rank]);
    if (other == first) continue;
    const auto [ours, theirs] = std::ranges::mismatch(first, other);
    fail("distribute", "rank ", rank, " has ", theirs == other.end() ? "nothing" : *theirs,
         " where rank 0 has ", ours == first.end() ? "nothing" : *ours);
  }
}

template <class T>
constexpr std::string_view policy_name() {
  if (std::same_as<T, float>) return "float";
  if (std::same_as<T, half>) return "half";
  if (std::same_as<T, bfloat16>) return "bfloat16";
  if (std::same_as<T, block8>) return "block8";
  if (std::same_as<T, master_copy>) return "master_copy";
  if (std::same_as<T, split_master>) return "split_master";
  if (std::same_as<T, kahan>) return "kahan";
  if (std::same_as<T, stochastic_update>) return "stochastic_update";
  if (std::same_as<T, direct_update>) return "direct_update";
  if (std::same_as<T, no_scaler>) return "no_scaler";
  if (std::same_as<T, static_scaler>) return "static_scaler";
  if (std::same_as<T, dynamic_scaler>) return "dynamic_scaler";
  return std::same_as<T, logmax_scaler> ? "logmax_scaler" : "a scaler of its own";
}

template <class P, class Rule, class Exec, class Transport>
class replica {
  using link = rank_link<Transport, Exec>;

 public:
  // The ranks have agreed on all that `describe` tells.
  replica(stepper<P, Rule, Exec>& owner, const link& ranks)
      : owner_(owner),
        link_(ranks),
        layout_(layout()),
        narrow_(owner.exec, owner.narrow.order(), ranks.size(), travels()),
        floats_(owner.exec, owner.floats.order(), ranks.size(), travels()),
        roll_(static_cast<std::size_t>(ranks.size())),
        presence_(roll_.size() * owner.tensors.size()) {}

  static std::string describe(stepper<P, Rule, Exec>& owner) {
    std::string text;
    const auto item = [&](const auto&... parts) { (append_text(text, parts), ...), text += '\0'; };
    item("the rule ", name_of<Rule>());
    item("weights in ", policy_name<typename P::weight>());
    item("gradients in ", policy_name<typename P::gradient>());
    item("moments in ", policy_name<typename P::state>());
    item(policy_name<typename P::update>());
    item(policy_name<typename P::scaler>());
    item(backend<Exec>::arithmetic(), " kernels (LOWPREC_ISA chooses a CPU's)");
    for (const tensor_record& each : owner.tensors) {
      item("'", each.name, "' ", list_text(each.shape), each.is_float ? " of floats" : "",
           " in group ", static_cast<std::size_t>(each.group),
           owner.is_frozen(each) ? ", frozen" : "");
    }
    for (const auto& [name, each] : owner.statistics.by_name())
      item("'", name, "' [", each.size, "]");
    if (owner.has_micro_batches) item("micro-batches under way");
    return text;
  }

  // As if rank 0 saved a checkpoint and the others loaded it.
  void copy_state_from_rank_0() {
    state_table table;
    std::string listed;
    if (link_.rank() == 0) owner_.list_state(table);
    for (const state_entry& entry : table.entries) listed += entry.name + '\0';
    const std::vector<std::string> names = items_of(link_.all_gather_text(listed)[0]);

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
  }

  void exchange() {
    const bool all_are_present = call_roll();
    for_each_set([&](auto& set, auto& wire) {
      using gradient = typename std::remove_reference_t<decltype(set)>::gradient;
      set.template carry_gradients<gradient>(
          owner_.has_micro_batches, wire.slots(), 1, [&](const tensor_record& each) {
            const carry mode = each.takes_part ? carry::copy : carry::clear;
            return owner_.is_frozen(each) ? std::nullopt : std::optional(mode);
          });
      wire.average(link_);
    });
    if (!all_are_present) find_present();
    owner_.prepare(false);
    for_each_set([](auto& set, auto& wire) { set.detour(wire.slots()); });
  }

  std::size_t bytes() const { return narrow_.bytes() + floats_.bytes(); }

 private:
  struct answer {
    float lr;
    std::uint16_t has_changed;
    std::uint16_t lacks_gradients;
  };

  auto travels() const {
    return [this](const tensor_record& each) { return !owner_.is_frozen(each); };
  }

  template <class F>
  void for_each_set(const F& f) {
    if constexpr (stepper<P, Rule, Exec>::has_narrow_tensors) f(owner_.narrow, narrow_);
    f(owner_.floats, floats_);
  }

  std::uint64_t layout() const {
    std::uint64_t hash = 0;
    for (const tensor_record& each : owner_.tensors) {
      hash =
          mix(hash + 2 * static_cast<std::size_t>(each.group) + (owner_.is_frozen(each) ? 1 : 0));
    }
    return hash;
  }

  // Whether every rank has every gradient. On a stream it asks nobody, because that would wait.
  bool call_roll() {
    const bool lacks = std::ranges::any_of(owner_.tensors, [&](const tensor_record& each) {
      return !each.takes_part && !owner_.is_frozen(each);
    });
    std::ranges::fill(roll_, answer{owner_.rule.lr, layout() != layout_, lacks});
    if constexpr (link::is_on_host) link_.all_gather_on_host(roll_);
    for (const answer& each : roll_) {
      const index_t rank = link::is_on_host ? &each - roll_.data() : link_.rank();
      if (each.has_changed != 0) {
        fail("optimizer::step", "rank ", rank,
             " has added, regrouped, frozen or unfrozen a tensor; ",
             "every rank must do the same and call distribute again");
      }
      if (each.lr != roll_[0].lr) {
        fail("optimizer::step", "rank ", rank, " has the rate ", each.lr, ", but rank 0 ",
             roll_[0].lr);
      }
    }
    return std::ranges::all_of(roll_, [](const answer& each) { return each.lacks_gradients == 0; });
  }

  // A tensor takes part if any rank has its gradient. Where ranks cannot be asked, all do.
  void find_present() {
    const std::size_t count = owner_.tensors.size();
    for (std::size_t i = 0; i < presence_.size(); ++i) {
      presence_[i] = !link::is_on_host || owner_.tensors[i % count].takes_part;
    }
    if constexpr (link::is_on_host) link_.all_gather_on_host(presence_);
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
  std::uint64_t layout_;
  gradient_exchange<typename P::gradient, Exec> narrow_;
  gradient_exchange<float, Exec> floats_;
  std::vector<answer> roll_;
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
  detail::check_ranks_agree(link.all_gather_text(replica::describe(owner)));
  if (owner.has_micro_batches)
    detail::fail("distribute", "micro-batches are under way; step first");

  for (detail::tensor_record& each : owner.tensors) each.takes_part = false;
  owner.prepare(false);
  const auto own = std::make_shared<replica>(owner, link);
  own->copy_state_from_rank_0();
  owner.exchange_gradients = [own] { own->exchange(); };
  owner.exchange_bytes = own->bytes();
}

}  // namespace lowprec
