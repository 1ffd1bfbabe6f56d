// Writes what a run leaves. One output that fails, as on a full disk, does not cost the others.
#pragma once

#include <exception>
#include <map>
#include <string>

namespace examples {

class attempts {
 public:
  // Returns whether `write` succeeded.
  bool make(const std::string& output, const auto& write) {
    try {
      write();
      failures_.erase(output);
      return true;
    } catch (const std::exception& failure) {
      failures_[output] = failure.what();
      return false;
    }
  }

  // The cause, for each output whose latest attempt failed.
  const std::map<std::string, std::string>& failures() const { return failures_; }

 private:
  std::map<std::string, std::string> failures_;
};

}  // namespace examples
