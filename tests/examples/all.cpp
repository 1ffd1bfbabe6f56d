// The training examples as one program, in which they share their kernels: EXAMPLE [FLAG]...
#include <string_view>

#include "analog/example.hpp"
#include "charlm/example.hpp"
#include "examples/built.hpp"
#include "mnist/example.hpp"
#include "own_loop/example.hpp"
#include "resnet/example.hpp"

template <class... Examples>
int run_named(int argc, char** argv) {
  int status = 2;
  ((argc > 0 && argv[0] == std::string_view(Examples::name) &&
    examples::register_all<examples::built<Examples>, examples::cpu_device>() &&
    (status = examples::run_example<examples::built<Examples>>(argc, argv))),
   ...);
  return status;
}

int main(int argc, char** argv) {  // NOLINT(bugprone-exception-escape): run_command catches
  using namespace examples;
  return run_named<mnist, charlm, resnet, analog, own_loop>(argc - 1, argv + 1);
}
