// The order of work on the model's streams.
#pragma once

#include <cstddef>
#include <deque>
#include <functional>
#include <memory>
#include <utility>

namespace model {

// What a stream has yet to do, which goes on after the stream is destroyed.
struct backlog {
  std::deque<std::function<void()>> work;
  std::size_t finished = 0;

  std::size_t end() const { return finished + work.size(); }

  void run_to(std::size_t place) {
    while (finished < place) {
      const auto next = std::move(work.front());
      work.pop_front(), ++finished;
      next();
    }
  }
};

struct event {
  std::shared_ptr<backlog> stream;
  std::size_t place = 0;

  bool has_happened() const { return !stream || stream->finished >= place; }
};

}  // namespace model
