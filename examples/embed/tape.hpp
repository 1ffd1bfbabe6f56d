// The memory of one pass. It grows to fit the largest batch, and is then reused.
#pragma once

#include <cstddef>
#include <deque>

#include "lowprec/ops.hpp"

namespace embed {

class tape {
 public:
  // The array is valid until the tape is rewound.
  template <class T, std::size_t Rank>
  lowprec::array_view<T, Rank> take(const lowprec::index_t (&shape)[Rank]) {
    if (taken_ == arrays_.size()) arrays_.emplace_back();
    lowprec::index_t bytes = sizeof(T);
    for (const lowprec::index_t length : shape) bytes *= length;
    void* const memory = arrays_[taken_++].shaped({bytes}).data();
    return {static_cast<T*>(memory), shape};
  }

  void rewind() { taken_ = 0; }

 private:
  std::deque<lowprec::buffer<std::byte>> arrays_;
  std::size_t taken_ = 0;
};

}  // namespace embed
