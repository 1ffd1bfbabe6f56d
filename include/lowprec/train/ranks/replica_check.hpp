// Finds out whether the ranks' optimizers are still replicas of each other. In each step they
// compare a few hashes, and only where those differ the descriptions that name the difference.
#pragma once

#include <algorithm>
#include <bit>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "lowprec/train/optimizer/fingerprint.hpp"
#include "lowprec/train/optimizer/typed_core.hpp"
#include "lowprec/train/precision.hpp"

namespace lowprec::detail {

// Lists travel as one text, with a zero after each item.
struct item_list {
  std::string text;

  template <class... Parts>
  void operator()(const Parts&... parts) {
    text += text_of(parts...);
    text += '\0';
  }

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
                       std::string_view advice = "") {
  const std::vector<std::string> texts = link.all_gather_text(own.text);
  const std::vector<std::string> first = item_list::split(texts[0]);
  for (std::size_t rank = 1; rank < texts.size(); ++rank) {
    const std::vector<std::string> other = item_list::split(texts[rank]);
    if (other == first) continue;
    const auto [ours, theirs] = std::ranges::mismatch(first, other);
    fail(operation, "rank ", rank, " has ", theirs == other.end() ? "nothing" : *theirs,
         " where rank 0 has ", ours == first.end() ? "nothing" : *ours, advice);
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

// What may not change between `distribute` and a step.
template <class P, class Rule, class Exec>
item_list describe_layout(const typed_core<P, Rule, Exec>& owner) {
  item_list item;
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
    item("'", name, "' [", each.arrays.size, "] at ", each.arrays.offset);
  if (owner.has_micro_batches) item("micro-batches under way");
  return item;
}

// A rule's bytes may hold padding and pointers, so its settings are found by their usual names. One
// under another name shows in the weights, a step later.
template <class Rule, class Item>
void describe_rule(const Rule& rule, Item& item) {
#define LOWPREC_DETAIL_SETTING(name)                          \
  if constexpr (requires { static_cast<double>(rule.name); }) \
  item(#name " = ", static_cast<double>(rule.name))
  LOWPREC_DETAIL_SETTING(lr);
  LOWPREC_DETAIL_SETTING(weight_decay);
  LOWPREC_DETAIL_SETTING(momentum);
  LOWPREC_DETAIL_SETTING(nesterov);
  LOWPREC_DETAIL_SETTING(beta1);
  LOWPREC_DETAIL_SETTING(beta2);
  LOWPREC_DETAIL_SETTING(beta2_decay);
  LOWPREC_DETAIL_SETTING(eps);
  LOWPREC_DETAIL_SETTING(eps1);
  LOWPREC_DETAIL_SETTING(eps2);
  LOWPREC_DETAIL_SETTING(d);
#undef LOWPREC_DETAIL_SETTING
}

template <class P, class Rule, class Exec, class Item>
void describe_settings(const typed_core<P, Rule, Exec>& owner, float clip_norm, Item& item) {
  describe_rule(owner.rule, item);
  item("clip_norm = ", clip_norm);
  item("the seed ", owner.seed);
  for (const group_settings& each : owner.groups) {
    if (each.lr) item("a group with lr = ", *each.lr);
    if (each.weight_decay) item("a group with weight_decay = ", *each.weight_decay);
    item("a group with lr_factor = ", each.lr_factor);
  }
  if constexpr (!std::derived_from<typename P::scaler, fixed_scale>) {
    const scaler_settings& s = owner.scaler->settings();
    item("a scaler with growth, backoff, growth_interval, hysteresis, min and max of ", s.growth,
         ", ", s.backoff, ", ", s.growth_interval, ", ", s.hysteresis, ", ", s.min, ", ", s.max);
  }
}

// A checksum of each array that replicas share. Moments that do not exist yet are zeros.
template <class Core>
item_list describe_state(Core& owner) {
  state_table table;
  owner.list_state(table);
  item_list item;
  std::vector<std::uint64_t> piece;
  for (const state_entry& entry : table.entries) {
    if (entry.name.ends_with("gradient_sum") || entry.name.ends_with("@proposed") ||
        owner.statistics.by_name().contains(entry.name)) {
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

  LOWPREC_HOST_DEVICE bool agrees_with(const rank_status& other) const {
    return settings == other.settings && weights == other.weights && same_bits(lr, other.lr) &&
           same_bits(loss_scale, other.loss_scale);
  }
};

// Completes the host's part of a status with the executor's.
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

template <class Weight>
struct weights_fingerprint_kernel {
  const weight_slot* weights;
  const gradient_slot* sizes;
  const work_item* chunks;
  std::int64_t* total;

  template <class Team>
  LOWPREC_LANEWISE void operator()(const Team& team, index_t item) const {
    const work_item chunk = chunks[item];
    const auto* const values = static_cast<const Weight*>(weights[chunk.tensor].weights);
    fingerprint<Team> own;
    team.each(chunk.begin(), chunk.end(sizes[chunk.tensor].size),
              [&](const typename Team::cursor& at)
                  LOWPREC_INLINE { own.add(at, at.load(values)); });
    const std::uint64_t placed =
        mix(weights[chunk.tensor].stream + static_cast<std::uint64_t>(chunk.number)) +
        own.total(team);
    if (team.leads()) team.add_to(total, static_cast<std::int64_t>(mix(placed) >> 32U));
  }
};

// In a CUDA graph nobody can throw, so every rank skips the step.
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

template <class P, class Rule, class Exec, class Link>
class replica_check {
 public:
  replica_check(typed_core<P, Rule, Exec>& owner, Link& link)
      : owner_(owner),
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
    for (const rank_status& each : on_host_) check_layout(each, &each - on_host_.data());
    for (const rank_status& each : on_host_) owner_.check_accumulated(each.unaccumulated);
    const bool agree = std::ranges::all_of(
        on_host_, [&](const rank_status& each) { return each.agrees_with(on_host_[0]); });
    if (!agree || std::ranges::any_of(on_host_, &rank_status::was_edited))
      name_difference(clip_norm);
    if (!agree) fail(operation, "the ranks' settings differ, in their last digits");
    accept_state();
    return std::ranges::none_of(on_host_, &rank_status::lacks_gradients);
  }

 private:
  static constexpr std::string_view operation = "optimizer::step";

  std::uint64_t layout() const {
    item_hash hash;
    for (const tensor_record& each : owner_.tensors) hash(each.group, owner_.is_frozen(each));
    hash(owner_.statistics.by_name().size());
    return hash.value;
  }

  rank_status post_status(float clip_norm) {
    item_hash settings;
    describe_settings(owner_, clip_norm, settings);
    rank_status own{};
    own.settings = settings.value;
    own.has_new_layout = layout() != layout_;
    own.was_edited = owner_.edits != edits_;
    own.lacks_gradients = std::ranges::any_of(owner_.tensors, [&](const tensor_record& each) {
      return !each.is_active && !owner_.is_frozen(each);
    });

    rank_status* const posted = statuses_.data() + link_.rank();
    launch(owner_.exec, 1, 1,
           status_kernel{own, owner_.lr, owner_.scaler->scale(), owner_.faults(), posted});
    owner_.for_each_run([](const tensor_record&) { return 0; },
                        [&](tensor_run run, const tensor_record& first) {
                          const work_span work = owner_.chunks.of(run);
                          owner_.visit_types(first, [&]<class Types>(Types) {
                            launch(owner_.exec, work.count, work.mean_size,
                                   weights_fingerprint_kernel<typename Types::weight>{
                                       owner_.weight_slots.data(), owner_.gradient_slots.data(),
                                       work.items, &posted->weights});
                          });
                        });
    return own;
  }

  static void check_layout(const rank_status& status, index_t rank) {
    if (!status.has_new_layout) return;
    fail(operation, "rank ", rank, " has added, regrouped, frozen or unfrozen a tensor; ",
         "every rank must do the same and call distribute again");
  }

  void name_difference(float clip_norm) {
    const rank_status& own = on_host_[static_cast<std::size_t>(link_.rank())];
    item_list settings;
    describe_settings(owner_, clip_norm, settings);
    settings("the rate ", own.lr, " from read_lr_from");
    settings("the loss scale ", own.loss_scale);
    check_ranks_agree(operation, link_, settings);
    check_ranks_agree(operation, link_, describe_state(owner_),
                      "; distribute gives every rank the state of rank 0");
  }

  typed_core<P, Rule, Exec>& owner_;
  Link& link_;
  std::uint64_t layout_;
  std::uint64_t edits_ = 0;
  buffer<rank_status, Exec> statuses_;
  std::vector<rank_status> on_host_;
};

}  // namespace lowprec::detail
