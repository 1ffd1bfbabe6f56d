// Trains a few rows of an embedding table or of an output layer, as peft's
// `trainable_token_indices` does. The optimizer gets a copy of those rows, and so keeps no state
// for the others.
#pragma once

#include <cstddef>
#include <string_view>
#include <utility>
#include <vector>

#include "finetune/model.hpp"

namespace finetune {

template <class P, class Exec>
class trained_tokens {
 public:
  trained_tokens(auto& layer, std::vector<lp::index_t> tokens)
      : table_(&layer.weight()),
        tokens_(std::move(tokens)),
        rows_(layer.name() + ".token_adapter.trainable_tokens_delta",
              {std::ssize(tokens_), table_->shape()[1]}, table_->executor()) {}

  // In spite of peft's name for them, these replace the table's rows.
  nn::parameter<P, 2, Exec>& rows() { return rows_; }

  // Call it once the model has been added, without the table. This object then stands in for the
  // table's optimizer.
  void add_to(auto& optimizer) {
    rows_.add_to(optimizer);
    table_->requires_grad(true);
    table_->add_to(*this);
  }
  void add(std::string_view /*name*/, const auto& /*weights*/, const auto& /*gradient*/) {}

  void take_gradient() {
    gather(table_->gradient(), rows_.gradient());
    table_->zero_grad();
  }

  void read_from_table() { gather(std::as_const(*table_).values(), rows_.values()); }

  void write_to_table() {
    for (std::size_t i = 0; i < tokens_.size(); ++i)
      copy_row(std::as_const(rows_).values(), static_cast<lp::index_t>(i), table_->values(),
               tokens_[i]);
  }

 private:
  void gather(const auto& whole, const auto& own) const {
    for (std::size_t i = 0; i < tokens_.size(); ++i)
      copy_row(whole, tokens_[i], own, static_cast<lp::index_t>(i));
  }

  void copy_row(const auto& from, lp::index_t source, const auto& to, lp::index_t target) const {
    const lp::index_t width = from.extent(1);
    lp::convert(rows_.executor(), lp::view(from.data() + source * width, width),
                lp::view(to.data() + target * width, width));
  }

  nn::parameter<P, 2, Exec>* table_;
  std::vector<lp::index_t> tokens_;
  nn::parameter<P, 2, Exec> rows_;
};

}  // namespace finetune
