// Times the steps of a run, and shows how far it is on a terminal.
#pragma once

#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <iomanip>
#include <iostream>
#include <string>
#include <utility>
#include <vector>

namespace examples {

class step_clock {
 public:
  step_clock(std::string label, std::int64_t steps, bool is_shown)
      : label_(std::move(label)),
        steps_(steps),
        on_terminal_(is_shown && isatty(STDERR_FILENO) != 0) {}
  step_clock(const step_clock&) = delete;
  step_clock& operator=(const step_clock&) = delete;
  ~step_clock() {
    if (on_terminal_) std::cerr << "\r\033[K";
  }

  // `step` returns its loss.
  template <class Step>
  void time(const Step& step) {
    const auto start = std::chrono::steady_clock::now();
    const float loss = step();
    times_.push_back(
        std::chrono::duration<double, std::milli>(std::chrono::steady_clock::now() - start)
            .count());
    if (on_terminal_) draw(loss);
  }

  // Zero if there was no step.
  double median_ms() {
    if (times_.empty()) return 0;
    std::ranges::sort(times_);
    return (times_[(times_.size() - 1) / 2] + times_[times_.size() / 2]) / 2;
  }

 private:
  void draw(float loss) const {
    constexpr std::size_t width = 30;
    const std::size_t full = times_.size() * width / static_cast<std::size_t>(steps_);
    std::cerr << '\r' << label_ << " [" << std::string(full, '#') << std::string(width - full, '.')
              << "] " << times_.size() << '/' << steps_ << "  loss " << std::fixed
              << std::setprecision(3) << loss << "\033[K";
  }

  std::string label_;
  std::int64_t steps_;
  std::vector<double> times_;
  bool on_terminal_;
};

}  // namespace examples
