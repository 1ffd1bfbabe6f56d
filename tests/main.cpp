// Runs the selected cases. A run that would check nothing does not pass.
#define DOCTEST_CONFIG_IMPLEMENT
#include <doctest/doctest.h>

#include <cstdlib>
#include <iostream>

#include "lowprec/cpu/dispatch.hpp"

namespace {

constexpr int skipped = 77;  // CTest's SKIP_RETURN_CODE
bool selection_is_empty = false;

struct selection_listener : doctest::IReporter {
  explicit selection_listener(const doctest::ContextOptions& /*options*/) {}

  void test_run_end(const doctest::TestRunStats& run) override {
    selection_is_empty = run.numTestCasesPassingFilters == 0;
  }

  void report_query(const doctest::QueryData& /*query*/) override {}
  void test_run_start() override {}
  void test_case_start(const doctest::TestCaseData& /*test*/) override {}
  void test_case_reenter(const doctest::TestCaseData& /*test*/) override {}
  void test_case_end(const doctest::CurrentTestCaseStats& /*test*/) override {}
  void test_case_exception(const doctest::TestCaseException& /*exception*/) override {}
  void test_case_skipped(const doctest::TestCaseData& /*test*/) override {}
  void subcase_start(const doctest::SubcaseSignature& /*subcase*/) override {}
  void subcase_end() override {}
  void log_assert(const doctest::AssertData& /*assertion*/) override {}
  void log_message(const doctest::MessageData& /*message*/) override {}
};

bool lacks_requested_isa() {
  namespace cpu = lowprec::detail::cpu;
  const char* const requested = std::getenv("LOWPREC_ISA");  // NOLINT(concurrency-mt-unsafe)
  return requested != nullptr && *requested != '\0' && !cpu::supports(cpu::allowed_level());
}

}  // namespace

int main(int argc, char** argv) {  // NOLINT(bugprone-exception-escape): that fails the test
  if (lacks_requested_isa()) {
    std::cerr << "skipped: this CPU has only " << lowprec::instruction_set() << '\n';
    return skipped;
  }
  doctest::registerReporter<selection_listener>("selection", 1, false);
  const int status = doctest::Context(argc, argv).run();
  if (!selection_is_empty) return status;
  std::cerr << "the filters select no test case\n";
  return EXIT_FAILURE;
}
