// Finds out whether the ranks' optimizers are still replicas of each other. In each step they
// compare a few hashes. Only if those differ do they exchange text, to name the difference.
#pragma once

#include <algorithm>
#include <bit>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "lowprec/train/ranks/replica_types.hpp"

namespace lowprec::detail {

// Lists travel as one text, with a zero after each item.
struct item_list {
  std::string text;

  template <class... Parts>
  void operator()(const Parts&... parts) {
    text += text_of(parts...);
    text += '\0';
  }

  LOWPREC_DETAIL_ON_DEMAND
  static std::vector<std::string> split(const std::string& text) {
    std::vector<std::string> items(1);
    for (const char letter : text)
      letter == '\0' ? (void)items.emplace_back() : items.back().push_back(letter);
    items.pop_back();
    return items;
  }
};

// Takes the same items, and hashes their numbers without allocating.
struct item_hash {
  std::uint64_t value = 0;

  template <class... Parts>
  void operator()(const Parts&... parts) {
    (add(parts), ...);
  }

  template <class Part>
  void add(const Part& part) {
    if constexpr (std::floating_point<Part>) {
      add(std::bit_cast<std::uint64_t>(double{part}));
    } else if constexpr (!std::convertible_to<Part, std::string_view>) {
      value = mix(value + 1 + static_cast<std::uint64_t>(part));
    }
  }
};

// Every rank finds the same first difference, so all of them throw.
template <class Link>
void check_ranks_agree(std::string_view operation, const Link& link, const item_list& own,
                       std::string_view advice) {
  const std::vector<std::string> texts = link.all_gather_text(own.text);
  const std::vector<std::string> first = item_list::split(texts[0]);
  for (std::size_t rank = 1; rank < texts.size(); ++rank) {
    const std::vector<std::string> other = item_list::split(texts[rank]);
    if (other == first) continue;
    const auto [ours, theirs] =
        std::mismatch(first.begin(), first.end(), other.begin(), other.end());
    fail(operation, "rank ", rank, " has ", theirs == other.end() ? "nothing" : *theirs,
         " where rank 0 has ", ours == first.end() ? "nothing" : *ours, "; ", advice);
  }
}

// What may not change between `distribute` and a step.
template <class Exec>
item_list describe_layout(const optimizer_core<Exec>& owner, const replica_types<Exec>& types) {
  constexpr const char* roles[] = {"the rule ",   "weights in ",        "gradients in ",
                                   "moments in ", "the update policy ", "the scaler "};
  item_list item;
  for (std::size_t i = 0; i < std::size(roles); ++i) item(roles[i], types.names[i]);
  item(backend<Exec>::arithmetic(), " kernels (LOWPREC_ISA sets a CPU's instruction set)");
  for (const tensor_record& each : owner.tensors) {
    item(each.is_float ? "the float tensor '" : "the tensor '", each.name, "' of shape ",
         list_text(each.shape), " in group ", static_cast<std::size_t>(each.group),
         owner.is_frozen(each) ? ", frozen" : "");
  }
  for (const auto& [name, each] : owner.statistics.by_name())
    item("the ", each.arrays.size, " running statistics '", name, "' at offset ",
         each.arrays.offset);
  for (const rank_state& each : owner.layer_states.all())
    item("the layer state '", each.name, "' of size ", each.count);
  if (owner.has_micro_batches) item("accumulated micro-batches");
  return item;
}

template <class Exec, class Item>
void describe_settings(const optimizer_core<Exec>& owner, const replica_types<Exec>& types,
                       float clip_norm, Item& item) {
  types.visit_rule(owner, [&](const char* name, double value) { item(name, " = ", value); });
  item("clip_norm = ", clip_norm);
  item("the seed ", owner.seed);
  for (const group_settings& each : owner.groups) {
    if (each.lr) item("a group with lr = ", *each.lr);
    if (each.weight_decay) item("a group with weight_decay = ", *each.weight_decay);
    item("a group with lr_factor = ", each.lr_factor);
  }
  if (types.adapting != nullptr) {
    const auto& [initial, growth, backoff, interval, hysteresis, min, max] = *types.adapting;
    item("a scaler with growth = ", growth, ", backoff = ", backoff, ", min = ", min,
         ", max = ", max);
    item("a scaler with growth_interval = ", interval, ", hysteresis = ", hysteresis);
  }
}

// A checksum of each array that replicas share. Moments that do not exist yet are zeros.
template <class Exec>
item_list describe_state(optimizer_core<Exec>& owner, const replica_types<Exec>& types) {
  state_table table;
  types.list_state(owner, table);
  item_list item;
  std::vector<std::uint64_t> piece;
  for (const state_entry& entry : table.entries) {
    if (entry.name.ends_with("gradient_sum") || entry.name.ends_with("@proposed") ||
        entry.name.ends_with("@guard") || owner.statistics.by_name().contains(entry.name)) {
      continue;
    }
    item_hash hash;
    bool is_zero = true;
    state_entry::for_each_piece(entry.size(), [&](index_t first, index_t count) {
      piece.assign(static_cast<std::size_t>(ceil_div(count * entry.kind.bytes, 8)), 0);
      entry.read(first, count, piece.data());
      for (const std::uint64_t word : piece) hash(word), is_zero = is_zero && word == 0;
    });
    if (!is_zero || !entry.reset) item("'", entry.name, "' with checksum ", hash.value >> 32U);
  }
  return item;
}

// What a rank tells the others before each step.
struct rank_status {
  std::uint64_t settings;
  std::int64_t weights;  // a sum of fingerprints
  float lr;              // from `read_lr_from`
  float loss_scale;
  float unaccumulated;
  bool has_new_layout;
  bool was_edited;
  bool lacks_gradients;
  bool has_faulty_gradient;

  LOWPREC_HOST_DEVICE bool agrees_with(const rank_status& other) const {
    return settings == other.settings && weights == other.weights && same_bits(lr, other.lr) &&
           same_bits(loss_scale, other.loss_scale);
  }
};

// Completes a status with the values that are in the executor's memory.
struct status_kernel {
  rank_status of_host;
  const float* lr;
  const float* loss_scale;
  const step_faults* faults;
  rank_status* status;

  template <class Team>
  LOWPREC_LANEWISE void operator()(const Team& team, index_t /*item*/) const {
    if (!team.leads()) return;
    *status = of_host;
    status->lr = lr != nullptr ? *lr : 0;
    status->loss_scale = *loss_scale;
    status->unaccumulated = faults->unaccumulated;
  }
};

// The replay of a CUDA graph cannot throw, so if the ranks differ, they all skip the step.
struct compare_statuses_kernel {
  const rank_status* statuses;
  index_t ranks;
  step_faults* faults;

  template <class Team>
  LOWPREC_LANEWISE void operator()(const Team& team, index_t /*item*/) const {
    for (index_t rank = 0; team.leads() && rank < ranks; ++rank) {
      faults->replicas_differ = faults->replicas_differ || !statuses[rank].agrees_with(statuses[0]);
      faults->unaccumulated = lane::max(faults->unaccumulated, statuses[rank].unaccumulated);
    }
  }
};

template <class Exec>
class replica_check {
 public:
  replica_check(optimizer_core<Exec>& owner, const replica_types<Exec>& types,
                rank_link<Exec>& link)
      : owner_(owner),
        types_(types),
        link_(link),
        layout_(layout()),
        statuses_(link.size(), owner.exec),
        on_host_(static_cast<std::size_t>(link.size())) {}

  void accept_state() { edits_ = owner_.edits; }

  // Throws on all ranks if they differ. Returns whether every rank has every gradient.
  bool run(float clip_norm) {
    const rank_status own = post_status(clip_norm);
    link_.all_gather(statuses_.data(), 1);
    if (!link_.can_wait()) {
      check_layout(own, link_.rank());
      launch(owner_.exec, 1, 1,
             compare_statuses_kernel{statuses_.data(), link_.size(), owner_.faults()});
      return !own.lacks_gradients;
    }
    statuses_.copy_to(on_host_.data(), link_.size());
    bool agree = true;
    bool was_edited = false;
    bool all_have_gradients = true;
    for (const rank_status& each : on_host_) {
      check_layout(each, &each - on_host_.data());
      agree = agree && each.agrees_with(on_host_[0]);
      was_edited = was_edited || each.was_edited;
      all_have_gradients = all_have_gradients && !each.lacks_gradients;
    }
    for (const rank_status& each : on_host_) owner_.check_accumulated(each.unaccumulated);
    if (own.has_faulty_gradient) return false;  // The step throws by itself, and names the tensor.
    for (const rank_status& each : on_host_) {
      if (!each.has_faulty_gradient) continue;
      fail(operation, "on rank ", &each - on_host_.data(),
           ", the gradient of tied weights lacks one layer's contribution; see that rank's error");
    }
    if (!agree || was_edited) name_difference(clip_norm);
    if (!agree) fail(operation, "a setting differs between the ranks, but only in its last digits");
    accept_state();
    return all_have_gradients;
  }

 private:
  static constexpr std::string_view operation = "optimizer::step";

  std::uint64_t layout() const {
    item_hash hash;
    for (const tensor_record& each : owner_.tensors) hash(each.group, owner_.is_frozen(each));
    hash(owner_.statistics.by_name().size(), owner_.layer_states.all().size());
    return hash.value;
  }

  rank_status post_status(float clip_norm) {
    item_hash settings;
    describe_settings(owner_, types_, clip_norm, settings);
    rank_status own{};
    own.settings = settings.value;
    own.has_new_layout = layout() != layout_;
    own.was_edited = owner_.edits != edits_;
    for (const tensor_record& each : owner_.tensors) {
      own.lacks_gradients = own.lacks_gradients || (!each.is_active && !owner_.is_frozen(each));
      own.has_faulty_gradient = own.has_faulty_gradient || each.has_faulty_gradient();
    }

    rank_status* const posted = statuses_.data() + link_.rank();
    launch(owner_.exec, 1, 1,
           status_kernel{own, owner_.lr, types_.loss_scale, owner_.faults(), posted});
    owner_.for_each_run([](const tensor_record&) { return 0; },
                        [&](tensor_run run, const tensor_record& first) {
                          types_.fingerprint[first.is_float ? 1 : 0](owner_, owner_.chunks.of(run),
                                                                     &posted->weights);
                        });
    return own;
  }

  static void check_layout(const rank_status& status, index_t rank) {
    if (!status.has_new_layout) return;
    fail(operation, "rank ", rank, " has added, regrouped, frozen or unfrozen a tensor; ",
         "make the same change on every rank, and call distribute again");
  }

  LOWPREC_DETAIL_SETUP void name_difference(float clip_norm) {
    const rank_status& own = on_host_[static_cast<std::size_t>(link_.rank())];
    item_list settings;
    describe_settings(owner_, types_, clip_norm, settings);
    settings("the learning rate ", own.lr, " from read_lr_from");
    settings("the loss scale ", own.loss_scale);
    check_ranks_agree(operation, link_, settings, "every rank must use the same settings");
    check_ranks_agree(operation, link_, describe_state(owner_, types_),
                      "call distribute again to give every rank the weights and state of rank 0");
  }

  optimizer_core<Exec>& owner_;
  const replica_types<Exec>& types_;
  rank_link<Exec>& link_;
  std::uint64_t layout_;
  std::uint64_t edits_ = 0;
  buffer<rank_status, Exec> statuses_;
  std::vector<rank_status> on_host_;
};

}  // namespace lowprec::detail
