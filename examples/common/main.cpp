// The program of the example that the build names, with its first policy. CMake writes a source for
// each of the others.
#include EXAMPLE_HEADER

const examples::on_cpu<examples::EXAMPLE, 0> policy0;

int main(int argc, char** argv) {  // NOLINT(bugprone-exception-escape): run_command catches
  return examples::run_example<examples::EXAMPLE>(argc, argv);
}
