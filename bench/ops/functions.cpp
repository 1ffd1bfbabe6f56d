#include "ops/functions.hpp"

namespace bench {

void* arrays::allocate(int64_t bytes) {
  return own<array<std::byte>>(static_cast<std::size_t>(bytes))->data();
}

lp::array_view<const std::int32_t, 1> arrays::indices(int64_t count, int64_t classes) {
  const auto values = zeros<std::int32_t>(count);
  for (int64_t i = 0; i < count; ++i) values(i) = static_cast<std::int32_t>(i * 7919 % classes);
  return values;
}

void enter_passes(const std::vector<std::string>& names, const std::vector<sizes>& shapes,
                  const std::string& type, setup_function setup) {
  for (std::size_t pass = 0; pass < names.size(); ++pass) {
    for (const sizes& shape : shapes) {
      const std::string input = shape_text(shape);
      enter({names[pass], input, type}, {"ops/" + names[pass] + " " + input, type}, [=] {
        const auto make = std::make_shared<arrays>();
        const passes all = setup(*make, shape);
        if (pass > 0) all.front().call();
        trial timed = all.at(pass);
        timed.data = make;
        return timed;
      });
    }
  }
}

}  // namespace bench
