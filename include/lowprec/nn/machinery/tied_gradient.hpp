// Tied weights have one gradient, to which each of their layers adds its share. This decides
// whether a backward adds to the shares that are there or starts over, and notices a lost one.
#pragma once

#include <algorithm>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "lowprec/core/buffer.hpp"
#include "lowprec/core/parameter_record.hpp"
#include "lowprec/train/optimizer/fingerprint.hpp"

namespace lowprec::detail {

template <class T>
struct fingerprint_body {
  const T* values;
  std::int64_t* totals;  // of each range

  template <class Team>
  LOWPREC_LANEWISE void operator()(const Team& team, index_t begin, index_t end) const {
    fingerprint<Team> own;
    team.each(begin, end, [&](const typename Team::cursor& at) LOWPREC_INLINE {
      own.add(at, at.load(values));
    });
    const std::uint32_t total = own.total(team);
    if (team.leads()) totals[begin / chunk_size] = total;
  }
};

// An optimizer of the user's own does not say when it takes a gradient, but it changes the weights.
struct update_watch {
  virtual ~update_watch() = default;
  virtual void remember() = 0;
  virtual bool sees_change() = 0;  // waits for the executor
};

template <class T, class Exec>
class fingerprint_watch final : public update_watch {
 public:
  fingerprint_watch(const array_view<const T, 1>& weights, const Exec& exec)
      : weights_(weights),
        count_(ceil_div(weights.size(), chunk_size)),
        hashes_(2 * count_, exec) {}

  void remember() override { hash_into(hashes_.data()); }

  bool sees_change() override {
    hash_into(hashes_.data() + count_);
    on_host_.resize(static_cast<std::size_t>(2 * count_));
    hashes_.copy_to(on_host_.data(), 2 * count_);
    return !std::equal(on_host_.begin() + count_, on_host_.end(), on_host_.begin());
  }

 private:
  // NOLINTNEXTLINE(readability-non-const-parameter): the kernel writes through it
  void hash_into(std::int64_t* totals) {
    launch_ranges(hashes_.executor(), weights_.size(),
                  fingerprint_body<T>{weights_.data(), totals});
  }

  array_view<const T, 1> weights_;
  index_t count_;
  buffer<std::int64_t, Exec> hashes_;
  std::vector<std::int64_t> on_host_;
};

// Sets of layers are bits, by their places in `names`.
class tied_gradient {
 public:
  static constexpr std::size_t max_layers = 64;

  tied_gradient(const std::deque<std::string>& names, parameter_record& record,
                std::unique_ptr<update_watch> updates)
      : names_(names), record_(record), updates_(std::move(updates)) {}

  void note_forward(std::size_t layer) {
    catch_up();
    // No step of ours will refuse that gradient, and somebody may have used it.
    if (lost_ != 0 && !has_optimizer() && !may_be_new_pass_) {
      const std::string fault = record_.gradient_fault;
      start_over();
      fail(names_[0], fault);
    }
    waiting_ |= bit_of(layer);
    late_ |= bit_of(layer);
  }

  void note_skipped_backward(std::size_t layer) { waiting_ &= ~bit_of(layer); }

  // Returns whether the layer adds its share, which it always does if it was `told_to_add`.
  bool note_backward(std::size_t layer, bool told_to_add) {
    catch_up();
    const std::uint64_t own = bit_of(layer);
    if (!told_to_add) settle_earlier_shares(layer);
    const bool adds = told_to_add || shares_ != 0;
    shares_ |= own;
    waiting_ &= ~own;
    late_ = 0;
    was_read_ = false;
    set_lost(lost_ & ~own);
    if (!has_optimizer() && (spans_passes_ || std::cmp_less(std::popcount(shares_), names_.size())))
      updates_->remember();
    return adds;
  }

  void note_read() {
    catch_up();
    if (lost_ != 0) fail(names_[0], record_.gradient_fault);
    was_read_ = true;
  }

  void start_over() {
    shares_ = 0;
    spans_passes_ = may_be_new_pass_ = false;
    set_lost(0);
  }

 private:
  static std::uint64_t bit_of(std::size_t layer) { return std::uint64_t{1} << layer; }
  const std::string& first_of(std::uint64_t layers) const {
    return names_[static_cast<std::size_t>(std::countr_zero(layers))];
  }
  bool has_optimizer() const { return record_.optimizers > 0; }

  // Shares do not outlast an optimizer's taking them, or the weights that they belong to.
  void catch_up() {
    if (std::exchange(updates_seen_, record_.updates) != record_.updates) start_over();
  }

  // Keeps those that belong with this layer's, and drops those of an earlier pass.
  void settle_earlier_shares(std::size_t layer) {
    const std::uint64_t own = bit_of(layer);
    if ((shares_ & (own | waiting_)) != 0) {
      // A layer cannot take back its own share alone, so all go. The others have to come again if
      // this backward is a repeat, or if the user may have meant them to stay.
      const bool is_repeat = (shares_ & own & ~waiting_) != 0;
      const bool seems_unused =
          spans_passes_ && (has_optimizer() || (!was_read_ && !updates_->sees_change()));
      const bool all_belong = is_repeat || seems_unused;
      const std::uint64_t lost =
          (is_repeat ? lost_ : 0) | (shares_ & (all_belong ? shares_ : waiting_));
      start_over();
      lost_ = lost;
      may_be_new_pass_ = seems_unused && !is_repeat;
    } else if (shares_ != 0 && (late_ & own) != 0) {
      if (!has_optimizer() && updates_->sees_change()) return start_over();
      if (!has_optimizer() && was_read_) {
        fail(names_[layer], "its gradient has been read, and still holds the share of '",
             first_of(shares_), "' from an earlier pass; call zero_grad() on these weights to ",
             "drop that, or pass write::add to keep it");
      }
      spans_passes_ = true;
    }
  }

  void set_lost(std::uint64_t layers) {
    lost_ = layers;
    record_.gradient_fault.clear();
    if (layers == 0) return;
    record_.gradient_fault =
        text_of("the gradient of these tied weights lacks the share of '", first_of(layers),
                "', because one of their layers has run again; run the backward of all of them, ",
                "or call zero_grad() on the weights before a new pass");
  }

  const std::deque<std::string>& names_;
  parameter_record& record_;
  std::unique_ptr<update_watch> updates_;

  std::uint64_t shares_ = 0;   // that the gradient holds
  std::uint64_t lost_ = 0;     // that it should hold too
  std::uint64_t waiting_ = 0;  // have had a training forward since their last backward
  std::uint64_t late_ = 0;     // have had one since the last backward of any layer
  std::uint64_t updates_seen_ = 0;
  bool spans_passes_ = false;     // one share's forward came after another's backward
  bool may_be_new_pass_ = false;  // if the user read the earlier shares through an old view
  bool was_read_ = false;         // by the user, since the last backward
};

}  // namespace lowprec::detail
