// A simulated analog tile: a crossbar of conductances that multiplies in one read and learns by
// pulses. It uses nothing but lowprec's public interface.
#pragma once

#include <cmath>
#include <cstdint>
#include <string>

#include "lowprec/lowprec.hpp"

namespace examples {

namespace lp = lowprec;

// A converter between numbers and voltages: so many steps each way, up to a range.
struct converter {
  static constexpr bool lanewise = true;
  float range;
  float steps;

  // What is not finite stays so, or an overflow would go unseen.
  template <class Lane>
  LOWPREC_LANEWISE Lane operator()(const Lane& x) const {
    const Lane level = lp::lane::round(lp::lane::clamp_magnitude(x, range) * (steps / range));
    return lp::lane::select(lp::lane::is_finite(x), level * (range / steps), x);
  }
};

// An input that the converter clipped gets no gradient, or it would be pushed ever further out.
struct unless_clipped {
  static constexpr bool lanewise = true;
  float range;

  template <class Lane>
  LOWPREC_LANEWISE Lane operator()(const Lane& x, const Lane& gradient) const {
    return gradient * lp::lane::select(lp::lane::abs(x) < range, Lane(1.0F), 0.0F);
  }
};

struct add_noise {
  static constexpr bool lanewise = true;

  template <class Lane>
  LOWPREC_LANEWISE Lane operator()(const Lane& weight, const Lane& noise) const {
    return weight + noise;
  }
};

// The tile's update rule. A digital side gathers Adam's steps, and sends them as whole pulses: a
// few at most, and none past the ends of a device's range.
struct pulsed_adam {
  float lr = 1e-3F;
  float pulse = 0x1p-10F;
  float most_pulses = 2;
  float largest_weight = 0.5F;

  static constexpr const char* name = "pulsed_adam";
  static constexpr int moments = 3;  // Adam's two, and what is still owed

  LOWPREC_HOST_DEVICE static auto at_step(std::int64_t step) { return lp::adam{}.at_step(step); }

  template <class Lane, class Terms>
  LOWPREC_LANEWISE Lane apply(const Lane& weight, const Lane& gradient, Lane (&moment)[3],
                              const Terms& terms) const {
    Lane of_adam[] = {moment[0], moment[1]};
    const Lane owed = moment[2] + lp::adam{.lr = lr}.apply(weight, gradient, of_adam, terms);
    const Lane pulses = lp::lane::round(owed * (1 / pulse));
    moment[0] = of_adam[0];
    moment[1] = of_adam[1];
    moment[2] = owed - pulses * pulse;
    const Lane sent = lp::lane::clamp_magnitude(pulses, most_pulses) * pulse;
    return lp::lane::clamp_magnitude(weight + sent, largest_weight) - weight;
  }
};

// Takes the place of nn::linear. The bias is digital, and so is the backward pass, which takes the
// converters for smooth and uses the weights as they were read.
template <class P, class Exec>
class analog_tile {
  using activation = typename P::activation;
  using rows = lp::array_view<const activation, 2>;

  // The ranges hold a trained net's values, and the steps tell apart a new one's.
  static constexpr converter inputs{.range = 32, .steps = 2047};
  static constexpr converter outputs{.range = 128, .steps = 8191};
  static constexpr float read_noise = 0.002F;

 public:
  analog_tile(const std::string& name, lp::index_t columns, lp::index_t lines,
              const lp::nn::linear_settings& settings, const Exec& exec)
      : name_(name),
        exec_(exec),
        seed_(settings.seed),
        weight_(name + ".weight", {lines, columns}, exec),
        bias_(name + ".bias", {lines}, exec),
        read_memory_(0, exec),
        input_memory_(0, exec),
        output_memory_(0, exec),
        gradient_memory_(0, exec),
        one_(1, exec) {
    weight_.fill_uniform(1 / std::sqrt(static_cast<float>(columns)), seed_);
    lp::fill(exec, lp::view(one_), 1);
  }

  rows forward(const rows& x, lp::phase /*phase*/) {
    read_ = read_memory_.shaped(weight_.values().shape());
    lp::fill_normal(exec_, read_, read_noise,
                    {.seed = seed_, .stream = read_.size(), .step = ++reads_});
    lp::transform(exec_, add_noise{}, weight_.values(), read_, read_);

    x_ = input_memory_.shaped(x.shape());
    lp::transform(exec_, inputs, x, x_);
    const auto y = output_memory_.shaped({x.extent(0), read_.extent(0)});
    lp::gemm(exec_, x_, lp::transposed(read_), y, lp::chain{outputs, lp::bias{bias_.values()}});
    return y_ = y;
  }

  rows backward(const rows& dy) {
    const auto ones = lp::strided(one_.data(), {1, dy.extent(0)}, {0, 0});
    lp::gemm(exec_, ones, dy, lp::reshaped(bias_.gradient(), 1, dy.extent(1)));
    lp::gemm(exec_, lp::transposed(dy), x_, weight_.gradient());
    const auto dx = gradient_memory_.shaped(x_.shape());
    lp::gemm(exec_, dy, read_, dx);
    lp::transform(exec_, unless_clipped{inputs.range}, x_, dx, dx);
    return dx_ = dx;
  }

  void add_to(auto& digital, auto& pulsed) {
    bias_.add_to(digital);
    weight_.add_to(pulsed);
  }

  void list_state(lp::state_list& state) { state.add(lp::named(name_ + ".reads", reads_)); }

  // For diagnostics.
  const std::string& name() const { return name_; }
  const Exec& executor() const { return exec_; }
  rows output() const { return y_; }
  rows input_gradient() const { return dx_; }

 private:
  std::string name_;
  Exec exec_;
  lp::counter seed_;
  std::uint64_t reads_ = 0;
  lp::nn::parameter<P, 2, Exec> weight_;
  lp::nn::parameter<P, 1, Exec> bias_;
  lp::buffer<activation, Exec> read_memory_;
  lp::buffer<activation, Exec> input_memory_;
  lp::buffer<activation, Exec> output_memory_;
  lp::buffer<activation, Exec> gradient_memory_;
  lp::buffer<activation, Exec> one_;
  lp::array_view<activation, 2> read_;  // the weights with their noise
  lp::array_view<activation, 2> x_;
  rows y_;
  rows dx_;
};

}  // namespace examples
