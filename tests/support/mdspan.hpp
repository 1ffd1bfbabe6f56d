// The same checks for each implementation of mdspan.
#pragma once

#include "lowprec/core/mdspan.hpp"
#include "lowprec/numbers.hpp"
#include "support/checks.hpp"

namespace test {

// `span` has rank 2.
template <class Span>
void check_view_of(const Span& span) {
  const auto view = lp::view(span);
  REQUIRE(view.extent(0) == static_cast<lp::index_t>(span.extent(0)));
  REQUIRE(view.extent(1) == static_cast<lp::index_t>(span.extent(1)));
  for (int i = 0; i < view.extent(0); ++i) {
    for (int j = 0; j < view.extent(1); ++j)
      CHECK(static_cast<const void*>(&view(i, j)) == span.data_handle() + span.mapping()(i, j));
  }
}

}  // namespace test
