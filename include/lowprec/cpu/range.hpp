// A run of consecutive indices.
#pragma once

#include "lowprec/core/integer.hpp"

namespace lowprec::detail::cpu {

struct range {
  index_t begin;
  index_t end;

  bool operator==(const range&) const = default;
  index_t size() const { return end - begin; }
  bool contains(index_t i) const { return i >= begin && i < end; }
  // The part of at most `length` that starts at `first`.
  range piece(index_t first, index_t length) const { return {first, smaller(first + length, end)}; }
};

// One of so many shares of `count` items, whose sizes differ by at most one.
inline range even_share(index_t count, index_t shares, index_t which) {
  const auto start = [&](index_t i) { return count / shares * i + smaller(i, count % shares); };
  return {start(which), start(which + 1)};
}

}  // namespace lowprec::detail::cpu
