// resave FROM TO: loads every floating tensor of a file as floats, and saves them.
#include <exception>
#include <functional>
#include <iostream>
#include <map>
#include <numeric>
#include <string>
#include <vector>

#include "lowprec/checkpoint.hpp"

namespace lp = lowprec;

namespace {

class any_model {
 public:
  explicit any_model(const char* path) {
    for (const auto& [name, stored] : lp::list_tensors(path)) {
      if (stored.dtype.find('F') == std::string::npos) continue;
      const lp::index_t size =
          std::reduce(stored.shape.begin(), stored.shape.end(), lp::index_t{1}, std::multiplies{});
      tensors_[name] = {stored.shape, std::vector<float>(static_cast<std::size_t>(size))};
    }
  }

  void list_state(lp::state_list& state) {
    for (auto& [name, each] : tensors_) {
      const auto& n = each.shape;
      if (n.empty()) state.add(lp::named(name, each.values[0]));
      if (n.size() == 1) state.add(lp::named(name, each.values));
      if (n.size() == 2) state.add(lp::named(name, lp::view(each.values, n[0], n[1])));
      if (n.size() == 4) state.add(lp::named(name, lp::view(each.values, n[0], n[1], n[2], n[3])));
    }
  }

 private:
  struct tensor {
    std::vector<lp::index_t> shape;
    std::vector<float> values;
  };

  std::map<std::string, tensor> tensors_;
};

}  // namespace

int main(int argc, char** argv) try {
  if (argc != 3) return 2;
  any_model model(argv[1]);
  lp::load(argv[1], model);
  lp::save(argv[2], model);
  return 0;
} catch (const std::exception& failure) {
  std::cerr << failure.what() << '\n';
  return 1;
}
