// It must compile: the macros of Qt, Windows and Apple neither break our headers nor are lost.
// NOLINTBEGIN(bugprone-macro-parentheses)
#include <cstddef>  // libstdc++'s first header removes min and max

#define slots
#define signals public
#define emit
#define forever for (;;)
#define min(a, b) ((a) < (b) ? (a) : (b))
#define max(a, b) ((a) > (b) ? (a) : (b))
#define near
#define far
#define small char
#define check(condition) static_assert(condition)
// NOLINTEND(bugprone-macro-parentheses)

#include "lowprec/checkpoint.hpp"
#include "lowprec/numbers.hpp"

check(min(1, 2) + max(1, 2) == 3);

struct widget {
 signals:
  lowprec::optimizer<lowprec::mixed_fp16, lowprec::adamw> slots optimizer;
};
