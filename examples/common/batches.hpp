// Serves labelled images in batches, in an executor's memory.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <numeric>
#include <utility>
#include <vector>

#include "common/idx.hpp"
#include "common/shuffle.hpp"
#include "lowprec/lowprec.hpp"

namespace examples {

template <class T, class Exec>
class batches {
 public:
  struct batch {
    lowprec::array_view<const T, 4> images;  // pixels from -1 to 1
    lowprec::array_view<const std::uint8_t, 1> labels;
  };

  batches(const labelled_images& data, std::int64_t batch_size, const Exec& exec)
      : data_(data),
        batch_size_(std::min(static_cast<std::size_t>(batch_size), data.size())),
        order_(data.size()),
        images_(batch_size_ * area, exec),
        labels_(batch_size_, exec) {
    std::iota(order_.begin(), order_.end(), 0);
    for (std::size_t level = 0; level < shades_.size(); ++level) {
      shades_[level] = T(static_cast<double>(level) / 127.5 - 1);
    }
  }

  std::int64_t samples() const { return std::ssize(order_); }

  // How many batches there are from a sample on. The last may be short.
  std::int64_t count_from(std::int64_t sample) const {
    const auto size = static_cast<std::int64_t>(batch_size_);
    return (samples() - sample + size - 1) / size;
  }

  void shuffle(lowprec::counter seed, lowprec::counter epoch) {
    examples::shuffle(order_, seed, epoch);
  }

  // Of the batch that starts at a sample.
  std::int64_t size_at(std::int64_t sample) const {
    return std::min(static_cast<std::int64_t>(batch_size_), samples() - sample);
  }

  // One of `parts` nearly equal parts of that batch. Valid until the next call.
  batch load(std::int64_t sample, int part = 0, int parts = 1) {
    const auto start_of = [&](int which) {
      return static_cast<std::size_t>(sample + size_at(sample) * which / parts);
    };
    const std::size_t first = start_of(part);
    const std::size_t size = start_of(part + 1) - first;
    staged_images_.resize(size * area);
    staged_labels_.resize(size);
    for (std::size_t i = 0; i < size; ++i) {
      const std::uint8_t* pixels = &data_.pixels[order_[first + i] * area];
      std::transform(pixels, pixels + area, &staged_images_[i * area],
                     [&](std::uint8_t level) { return shades_[level]; });
      staged_labels_[i] = data_.labels[order_[first + i]];
    }
    images_.copy_from(staged_images_.data(), size * area);
    labels_.copy_from(staged_labels_.data(), size);
    return {lowprec::view(images_.data(), size, side, side, 1),
            lowprec::view(labels_.data(), size)};
  }

 private:
  static constexpr std::size_t side = labelled_images::side;
  static constexpr std::size_t area = side * side;

  const labelled_images& data_;
  std::size_t batch_size_;
  std::vector<std::size_t> order_;
  std::array<T, 256> shades_{};
  std::vector<T> staged_images_;
  std::vector<std::uint8_t> staged_labels_;
  lowprec::buffer<T, Exec> images_;
  lowprec::buffer<std::uint8_t, Exec> labels_;
};

}  // namespace examples
