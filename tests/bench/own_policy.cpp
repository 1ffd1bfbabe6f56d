// The three lines that docs/benchmarks.md has a user write.
// clang-format off
#include "steps.hpp"
struct mine : lowprec::mixed_bf16 { using state = lowprec::bfloat16; };
const bench::entries my_cases([] { bench::enter_policy<mine>("mine"); });
