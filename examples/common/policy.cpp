// One policy of the example that the build names. The first has the program's `main`.
#include EXAMPLE_HEADER

static_assert(std::tuple_size_v<decltype(examples::EXAMPLE::precisions)> == 8,
              "as in CMakeLists.txt");

const examples::on_cpu<examples::EXAMPLE, POLICY> registered;

#if POLICY == 0
int main(int argc, char** argv) {  // NOLINT(bugprone-exception-escape): run_command catches
  return examples::run_example<examples::EXAMPLE>(argc, argv);
}
#endif
