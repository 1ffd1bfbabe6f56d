// RMSNorm, y = x / sqrt(mean(x^2) + eps) * gain, on lowprec's public kernels and layers.
#pragma once

#include <string>
#include <tuple>

#include "lowprec/lowprec.hpp"

namespace examples {

namespace lp = lowprec;

template <class T>
struct rms_forward {
  const T* x;
  const float* gain;
  lp::index_t width;
  float* rstd;  // of each row, for the backward pass
  T* y;

  template <class Team>
  LOWPREC_LANEWISE void operator()(const Team& team, lp::index_t row) const {
    const T* const in = x + row * width;
    typename Team::lanes squares = 0.0F;
    team.each(0, width, [&](const auto& at) LOWPREC_INLINE {
      squares = squares + at.load(in) * at.load(in);
    });
    const float r =
        1 / lp::lane::sqrt(lp::team_sum(team, squares) / static_cast<float>(width) + 1e-6F);
    if (team.leads()) rstd[row] = r;
    team.each(0, width, [&](const auto& at) LOWPREC_INLINE {
      at.store(y + row * width, at.load(in) * r * at.load(gain));
    });
  }
};

template <class T>
struct rms_backward {
  rms_forward<T> saved;
  const T* dy;
  lp::nn::gradient_target<T> dx;
  lp::nn::gradient_target<float> d_gain;

  // As a kernel, it finds dx.
  template <class Team>
  LOWPREC_LANEWISE void operator()(const Team& team, lp::index_t row) const {
    const lp::index_t first = row * saved.width;
    const auto d_normed = [&](const auto& at)
                              LOWPREC_INLINE { return at.load(dy + first) * at.load(saved.gain); };
    typename Team::lanes products = 0.0F;
    team.each(0, saved.width, [&](const auto& at) LOWPREC_INLINE {
      products = products + d_normed(at) * normed(at, row);
    });
    const float mean = lp::team_sum(team, products) / static_cast<float>(saved.width);
    team.each(0, saved.width, [&](const auto& at) LOWPREC_INLINE {
      dx.from(first).put(at, (d_normed(at) - normed(at, row) * mean) * saved.rstd[row]);
    });
  }

  // As a job for `sum_columns`, it finds the gain's gradient.
  template <class Cursor, class Lanes>
  LOWPREC_LANEWISE void add(const Cursor& at, lp::index_t row, Lanes& sum) const {
    sum = sum + at.load(dy + row * saved.width) * normed(at, row);
  }
  LOWPREC_HOST_DEVICE void finish(lp::index_t column, double total) const {
    d_gain.put_one(column, static_cast<float>(total));
  }

  template <class Cursor>
  LOWPREC_LANEWISE auto normed(const Cursor& at, lp::index_t row) const {
    return at.load(saved.x + row * saved.width) * saved.rstd[row];
  }
};

template <class P, class Exec = lp::parallel>
struct rms_norm : lp::nn::layer<rms_norm<P, Exec>, P, Exec> {
  using T = typename P::activation;

  lp::nn::parameter<lp::fp32, 1, Exec> gain;
  lp::buffer<float, Exec> rstd;
  rms_forward<T> saved{};

  rms_norm(const std::string& name, lp::index_t width, const Exec& exec = {})
      : rms_norm::layer(name, exec), gain(name + ".weight", {width}, exec), rstd(0, exec) {
    gain.fill(1);
  }

  auto parts() { return std::tie(gain); }

  lp::array_view<const T, 2> forward(const lp::array_view<const T, 2>& x) {
    const lp::index_t rows = x.extent(0);
    const lp::index_t width = x.extent(1);
    if (width != gain.size()) throw lp::error(this->name() + ": x has another width");
    const auto y = this->begin_forward(x, x.shape());
    saved = {this->save_input(x).data(), this->save_weights(gain).data(), width,
             rstd.shaped({rows}).data(), y.data()};
    lp::launch(this->executor(), rows, width, saved);
    return this->end_forward(y);
  }

  void propagate(const lp::array_view<const T, 2>& dy, const lp::array_view<T, 2>& dx,
                 const lp::nn::backward_options& options) {
    const rms_backward<T> job{saved, dy.data(),
                              lp::nn::gradient_target<T>::of(dx.data(), options.input),
                              gain.target(options.weight)};
    if (!job.d_gain.is_skipped()) this->sum_columns(dy.extent(0), saved.width, job);
    if (options.input != lp::nn::write::skip)
      lp::launch(this->executor(), dy.extent(0), saved.width, job);
  }
};

}  // namespace examples
