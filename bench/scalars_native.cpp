// The build gives this file -O3 -march=native.
#include "scalar_loops.hpp"

namespace bench {
namespace {

struct native_flags {
  static constexpr const char* name = "native";
};

const entries native_scalar_entries(scalar_loops<native_flags>::enter_all);

}  // namespace
}  // namespace bench
