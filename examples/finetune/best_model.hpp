// Remembers the weights that had the lowest validation loss. They wait on the disk, so that they
// take no memory.
#pragma once

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cerrno>
#include <cmath>
#include <cstdint>
#include <filesystem>
#include <limits>
#include <string>
#include <system_error>

#include "finetune/job.hpp"

namespace finetune {

class mapped_file {
 public:
  explicit mapped_file(const std::string& path) : size_(std::filesystem::file_size(path)) {
    const int file = open(path.c_str(), O_RDONLY);
    data_ = mmap(nullptr, size_, PROT_READ, MAP_PRIVATE, file, 0);
    const int cause = errno;
    close(file);
    if (data_ == MAP_FAILED) throw std::system_error(cause, std::generic_category(), path);
  }
  mapped_file(const mapped_file&) = delete;
  mapped_file& operator=(const mapped_file&) = delete;
  ~mapped_file() { munmap(data_, size_); }

  auto bytes() const { return lp::view(static_cast<const std::uint8_t*>(data_), size_); }

 private:
  std::size_t size_;
  void* data_;
};

class best_model {
 public:
  // A resumed run's job says what was best before, and those weights are already in the file.
  best_model(const json& job, const hub_layout& layout, learner& model)
      : job_(job), layout_(layout), model_(model), file_(job["best"]["file"]) {
    if (job["best"].contains("step")) step_ = job["best"]["step"], loss_ = job["best"]["loss"];
    is_given_ = step_ == 0 && !std::filesystem::exists(file_);
  }

  bool exists() const { return std::isfinite(loss_); }
  std::int64_t step() const { return step_; }
  double loss() const { return loss_; }

  // Of the weights that the model has now. The last ones need no copy, and a pretrained model can
  // be read again.
  void consider(std::int64_t step, double loss, bool is_last) {
    if (!(loss < loss_)) return;
    const bool has_adapters = layout_.lora_rank > 0;
    const bool is_given = step == 0 && job_["load"].is_null() && !has_adapters;
    if (!is_last && !is_given) {
      export_part(has_adapters ? "adapter" : "model", file_,
                  has_adapters ? "F32" : job_["best"]["dtype"], layout_, model_);
    }
    step_ = step, loss_ = loss, is_given_ = is_given;
  }

  void restore() {
    if (is_given_) return load_given_model(job_, layout_, model_);
    (layout_.lora_rank > 0 ? load_adapter : load_pretrained)(file_, layout_, model_);
  }

  // Saves the objects and this one, so that a resumed run ends with the same model.
  void save_with(const std::string& path, std::int64_t steps, const examples::contents& objects) {
    const examples::contents both{[&](lp::state_list& list) {
      list.add(objects, lp::named("run@best_step", step_), lp::named("run@best_loss", loss_));
    }};
    if (is_given_ || step_ == steps) return lp::save(path, both);
    lp::save(path, both, lp::named("run@best_weights", mapped_file(file_).bytes()));
  }

 private:
  const json& job_;
  const hub_layout& layout_;
  learner& model_;
  std::string file_;
  std::int64_t step_ = 0;
  double loss_ = std::numeric_limits<double>::infinity();
  bool is_given_;
};

}  // namespace finetune
