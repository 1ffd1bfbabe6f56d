// Under the project's own flags.
#include "scalar_loops.hpp"

namespace bench {
namespace {

struct plain_flags {
  static constexpr const char* name = "O2";
};

const entries scalar_entries(scalar_loops<plain_flags>::enter_all);

}  // namespace
}  // namespace bench
