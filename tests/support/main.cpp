#define DOCTEST_CONFIG_IMPLEMENT
#include <doctest/doctest.h>

namespace {

int tests_run = 0;
bool was_query = false;

struct Counter : doctest::IReporter {
  explicit Counter(const doctest::ContextOptions& /*options*/) {}
  void test_case_start(const doctest::TestCaseData& /*test*/) override { ++tests_run; }
  void report_query(const doctest::QueryData& /*query*/) override { was_query = true; }
  void test_run_start() override {}
  void test_run_end(const doctest::TestRunStats& /*stats*/) override {}
  void test_case_reenter(const doctest::TestCaseData& /*test*/) override {}
  void test_case_end(const doctest::CurrentTestCaseStats& /*stats*/) override {}
  void test_case_exception(const doctest::TestCaseException& /*exception*/) override {}
  void subcase_start(const doctest::SubcaseSignature& /*signature*/) override {}
  void subcase_end() override {}
  void log_assert(const doctest::AssertData& /*data*/) override {}
  void log_message(const doctest::MessageData& /*data*/) override {}
  void test_case_skipped(const doctest::TestCaseData& /*test*/) override {}
};

}  // namespace

REGISTER_LISTENER("counter", 1, Counter);

/// A run in which every test was skipped is not a pass: it ends with the status that CTest shows as skipped.
int main(int argc, char** argv) {
  const int status = doctest::Context(argc, argv).run();
  return status == 0 && tests_run == 0 && !was_query ? 77 : status;
}
