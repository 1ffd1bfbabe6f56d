// The program of the example that the build names, with its first policy. CMake writes a source for
// each of the others.
#include EXAMPLE_HEADER

static_assert(std::tuple_size_v<decltype(examples::EXAMPLE::precisions)> <= 9,
              "as in CMakeLists.txt");

const examples::on_cpu<examples::EXAMPLE, 0> policy0;

int main(int argc, char** argv) {  // NOLINT(bugprone-exception-escape): run_command catches
  return examples::run_example<examples::EXAMPLE>(argc, argv);
}
