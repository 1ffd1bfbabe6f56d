// What the norms share: a gain and a bias for each column.
#pragma once

#include <cstddef>
#include <string>

#include "lowprec/nn/layer.hpp"
#include "lowprec/nn/parameter.hpp"

namespace lowprec::detail {

// The gain and the bias are floats under every policy: they are few, and a gain near 1 would lose
// small steps.
template <class Layer, class P, class Exec>
class norm_layer : public nn::layer<Layer, P, Exec> {
 public:
  static constexpr bool lends_output = true;

  auto parts() { return std::tie(weight_, bias_); }

  nn::parameter<fp32, 1, Exec>& weight() { return weight_; }
  const nn::parameter<fp32, 1, Exec>& weight() const { return weight_; }
  nn::parameter<fp32, 1, Exec>& bias() { return bias_; }
  const nn::parameter<fp32, 1, Exec>& bias() const { return bias_; }

 protected:
  LOWPREC_DETAIL_SETUP norm_layer(const std::string& name, index_t columns, float eps,
                                  bool has_bias, const Exec& exec)
      : nn::layer<Layer, P, Exec>(name, exec),
        eps_(eps),
        weight_(name + ".weight", {positive(name, "the width", columns)}, exec),
        bias_(name + ".bias", {has_bias ? columns : 0}, exec) {
    check_not_negative(name, "eps", eps);
    weight_.fill(1);
    weight_.record().settings["eps"] = {text_of(eps)};
  }

  index_t columns() const { return weight_.size(); }
  float eps() const { return eps_; }

  template <class X, std::size_t Rank>
  row_shape checked_rows(const array_view<X, Rank>& x) const {
    if (x.extent(Rank - 1) != columns())
      fail(this->name(), "x has shape ", shape_text(x), " but its last axis must be ", columns());
    return row_shape::of(x);
  }

 private:
  float eps_;
  nn::parameter<fp32, 1, Exec> weight_;
  nn::parameter<fp32, 1, Exec> bias_;
};

}  // namespace lowprec::detail
