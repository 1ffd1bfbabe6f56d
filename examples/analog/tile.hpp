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
template <class T>
struct unless_clipped {
  const T* x;
  const T* gradient;
  float range;
  lp::nn::gradient_target<T> dx;

  template <class Team>
  LOWPREC_LANEWISE void operator()(const Team& team, lp::index_t begin, lp::index_t end) const {
    team.each(begin, end, [&](const auto& at) LOWPREC_INLINE {
      const typename Team::lanes one = 1.0F;
      dx.put(at,
             at.load(gradient) * lp::lane::select(lp::lane::abs(at.load(x)) < range, one, 0.0F));
    });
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
class analog_tile : public lp::nn::layer<analog_tile<P, Exec>, P, Exec> {
  using activation = typename P::activation;
  using rows = lp::array_view<const activation, 2>;
  using write = lp::nn::write;

  // The ranges hold a trained net's values, and the steps tell apart a new one's.
  static constexpr converter dac{.range = 32, .steps = 2047};
  static constexpr converter adc{.range = 128, .steps = 8191};
  static constexpr float read_noise = 0.002F;

 public:
  lp::nn::parameter<P, 2, Exec> conductances;
  lp::nn::parameter<P, 1, Exec> bias;

  analog_tile(const std::string& name, lp::index_t inputs, lp::index_t outputs,
              const lp::nn::linear_settings& settings, const Exec& exec)
      : analog_tile::layer(name, exec),
        conductances(name + ".weight", {outputs, inputs}, exec),
        bias(name + ".bias", {outputs}, exec),
        seed_(settings.seed),
        read_memory_(0, exec),
        input_memory_(0, exec),
        gradient_memory_(0, exec),
        one_(1, exec) {
    conductances.fill_uniform(1 / std::sqrt(static_cast<float>(inputs)), seed_);
    lp::fill(exec, lp::view(one_), 1);
  }

  auto parts() { return std::tie(conductances, bias); }

  // The optimizers store the parameters.
  void list_state(lp::state_list& state) { state.add(lp::named(this->name() + ".reads", reads_)); }

  rows forward(const rows& x, lp::phase phase) {
    const Exec& exec = this->executor();
    const auto y = this->begin_forward(x, {x.extent(0), bias.values().size()}, phase);
    read_ = read_memory_.shaped(conductances.values().shape());
    lp::fill_normal(exec, read_, read_noise,
                    {.seed = seed_, .stream = read_.size(), .step = ++reads_});
    lp::transform(exec, add_noise{}, conductances.values(), read_, read_);
    x_ = input_memory_.shaped(x.shape());
    lp::transform(exec, dac, x, x_);
    lp::gemm(exec, x_, lp::transposed(read_), y, lp::chain{adc, lp::bias{bias.values()}});
    return this->end_forward(y);
  }

  void propagate(const rows& dy, const lp::array_view<activation, 2>& dx,
                 const lp::nn::backward_options& options) {
    const Exec& exec = this->executor();
    const auto multiply = [&](const rows& a, const rows& b, const auto& gradient) {
      if (gradient.is_skipped()) return;
      lp::gemm(exec, a, b, lp::view(gradient.data, a.extent(0), b.extent(1)),
               lp::axpby{.beta = gradient.adds ? 1.0F : 0.0F});
    };
    const auto ones = lp::strided(one_.data(), {1, dy.extent(0)}, {0, 0});
    multiply(ones, dy, bias.target(options.bias));
    multiply(lp::transposed(dy), x_, conductances.target(options.weight));
    if (options.input == write::skip) return;
    const auto smooth = gradient_memory_.shaped(x_.shape());
    lp::gemm(exec, dy, read_, smooth);
    lp::launch_ranges(
        exec, dx.size(),
        unless_clipped<activation>{
            x_.data(), smooth.data(), dac.range, {dx.data(), options.input == write::add}});
  }

 private:
  lp::counter seed_;
  std::uint64_t reads_ = 0;
  lp::buffer<activation, Exec> read_memory_;
  lp::buffer<activation, Exec> input_memory_;
  lp::buffer<activation, Exec> gradient_memory_;
  lp::buffer<activation, Exec> one_;
  lp::array_view<activation, 2> read_;  // the weights with their noise
  lp::array_view<activation, 2> x_;
};

}  // namespace examples
