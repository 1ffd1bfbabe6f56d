// The program of the example that the build names.
#include EXAMPLE_HEADER

int main(int argc, char** argv) {  // NOLINT(bugprone-exception-escape): run_command catches
  return examples::run_example<examples::EXAMPLE>(argc, argv);
}
