// Reads labelled images from IDX files, the format of MNIST, gzipped or not.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <optional>
#include <stdexcept>
#include <string>
#include <vector>

#include "common/input_file.hpp"

namespace examples {

// Refusing more than this keeps a damaged header from asking for all memory.
inline constexpr std::size_t most_idx_bytes = std::size_t{1} << 31U;

struct idx_array {
  std::vector<std::size_t> shape;
  std::vector<std::uint8_t> bytes;
  bool operator==(const idx_array&) const = default;
};

class idx_reader : input_file {
 public:
  using input_file::input_file;

  idx_array read(std::uint8_t rank) {
    const std::vector<std::uint8_t> magic = {0, 0, 8, rank};
    if (take(4) != magic) {
      fail(std::string("is not an IDX file of ") + (rank == 1 ? "labels" : "images"));
    }
    idx_array array;
    std::size_t size = 1;
    for (int axis = 0; axis < rank; ++axis) {
      std::size_t length = 0;
      for (const std::uint8_t byte : take(4)) length = length * 256 + byte;
      array.shape.push_back(length);
      size *= length;
      if (size > most_idx_bytes) fail("declares more than the limit of 2 GiB");
    }
    array.bytes = take(size);
    if (!read_up_to(1).empty()) fail("is longer than its header declares");
    return array;
  }

 private:
  std::vector<std::uint8_t> take(std::size_t count) {
    std::vector<std::uint8_t> bytes = read_up_to(count);
    if (bytes.size() < count) fail("is truncated");
    return bytes;
  }
};

// Finds `stem` under any of its usual names. Downloaders often leave several, which must agree.
inline idx_array read_idx(const std::filesystem::path& folder, const std::string& stem,
                          std::uint8_t rank) {
  const std::string kind = "idx" + std::to_string(rank) + "-ubyte";
  std::optional<idx_array> found;
  for (const std::string& ending :
       {"-" + kind, "-" + kind + ".gz", "." + kind, "." + kind + ".gz"}) {
    const auto path = folder / (stem + ending);
    if (!std::filesystem::is_regular_file(path)) continue;
    idx_array array = idx_reader(path).read(rank);
    if (found && array != *found) {
      throw std::runtime_error(path.string() + " differs from another " + stem + " file beside it");
    }
    found = std::move(array);
  }
  if (!found) throw std::runtime_error((folder / stem).string() + "-" + kind + "[.gz] is missing");
  return std::move(*found);
}

// Square grey images, with a label from 0 to 9 each.
struct labelled_images {
  static constexpr std::size_t side = 28;
  static constexpr std::uint8_t classes = 10;

  std::vector<std::uint8_t> pixels;
  std::vector<std::uint8_t> labels;

  // `part` is "train" or "t10k".
  labelled_images(const std::filesystem::path& folder, const std::string& part) {
    idx_array images = read_idx(folder, part + "-images", 3);
    labels = read_idx(folder, part + "-labels", 1).bytes;
    const auto fail = [&](const std::string& cause) {
      throw std::runtime_error((folder / part).string() + "-" + cause);
    };
    using std::to_string;
    if (images.shape[1] != side || images.shape[2] != side) {
      fail("images are " + to_string(images.shape[1]) + " x " + to_string(images.shape[2]) +
           ", not 28 x 28");
    }
    if (images.shape[0] != labels.size()) {
      fail("labels has " + to_string(labels.size()) + " labels for " + to_string(images.shape[0]) +
           " images");
    }
    if (labels.empty()) fail("images has no images");
    if (const auto most = std::ranges::max(labels); most >= classes) {
      fail("labels has the label " + to_string(most) + ", but labels go from 0 to 9");
    }
    pixels = std::move(images.bytes);
  }

  std::size_t size() const { return labels.size(); }
};

}  // namespace examples
