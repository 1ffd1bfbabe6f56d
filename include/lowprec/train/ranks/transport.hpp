// The collective operations between ranks. Data is staged where a transport cannot reach it.
#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "lowprec/core/buffer.hpp"

namespace lowprec {

/// Collective operations on bytes, called by all ranks in one order, with at most 2^30 bytes.
///   all_to_all(sent, received, n)  piece i of `sent`, of n bytes, goes to rank i
///   all_gather(all, n)             piece `rank()` of `all` goes to the same place on every rank
///   broadcast(data, n)             from rank 0
/// They block and work on the host's memory, unless the transport has an `executor()`.
template <class T>
concept transport = std::copy_constructible<T> &&
    requires(const T& ranks, void* data, std::size_t n) {
  { ranks.rank() } -> std::convertible_to<int>;
  { ranks.size() } -> std::convertible_to<int>;
  ranks.all_to_all(static_cast<const void*>(data), data, n);
  ranks.all_gather(data, n);
  ranks.broadcast(data, n);
};

namespace detail {

// A type-erased transport, so that the code above it is compiled once.
struct any_transport {
  virtual ~any_transport() = default;
  virtual void all_to_all(const void* sent, void* received, std::size_t bytes) const = 0;
  virtual void all_gather(void* all, std::size_t bytes) const = 0;
  virtual void broadcast(void* data, std::size_t bytes) const = 0;
  // False while a transport on a stream is being captured into a CUDA graph.
  virtual bool can_wait() const = 0;

  index_t rank = 0;
  index_t size = 1;
  bool is_on_host = true;
};

template <class Transport>
class erased_transport final : public any_transport {
 public:
  static constexpr bool has_executor = requires(const Transport& t) { t.executor(); };

  explicit erased_transport(const Transport& ranks) : ranks_(ranks) {
    rank = ranks.rank(), size = ranks.size(), is_on_host = !has_executor;
  }

  void all_to_all(const void* sent, void* received, std::size_t bytes) const override {
    ranks_.all_to_all(sent, received, bytes);
  }
  void all_gather(void* all, std::size_t bytes) const override { ranks_.all_gather(all, bytes); }
  void broadcast(void* data, std::size_t bytes) const override { ranks_.broadcast(data, bytes); }

  bool can_wait() const override {
    if constexpr (requires { ranks_.is_capturing(); }) {
      return !ranks_.is_capturing();
    } else {
      return true;
    }
  }

 private:
  Transport ranks_;
};

template <class Exec>
class rank_link {
 public:
  rank_link(std::unique_ptr<any_transport> ranks, const Exec& exec)
      : ranks_(std::move(ranks)), exec_(exec), on_device_(0, exec) {}

  index_t rank() const { return ranks_->rank; }
  index_t size() const { return ranks_->size; }
  bool can_wait() const { return ranks_->can_wait(); }

  // These three take `count` elements for each rank, or for all, in the executor's memory.

  template <class T>
  void all_to_all(const T* sent, T* received, index_t count) {
    if (!needs_staging()) return ranks_->all_to_all(sent, received, bytes<T>(count));
    const std::size_t total = bytes<T>(count * size());
    staging_.resize(2 * total);
    backend<Exec>::copy(exec_, staging_.data(), sent, total);
    ranks_->all_to_all(staging_.data(), staging_.data() + total, bytes<T>(count));
    backend<Exec>::copy(exec_, received, staging_.data() + total, total);
  }

  template <class T>
  void all_gather(T* all, index_t count) {
    if (!needs_staging()) return ranks_->all_gather(all, bytes<T>(count));
    staging_.resize(bytes<T>(count * size()));
    backend<Exec>::copy(exec_, staging_.data() + bytes<T>(count * rank()), all + count * rank(),
                        bytes<T>(count));
    ranks_->all_gather(staging_.data(), bytes<T>(count));
    backend<Exec>::copy(exec_, all, staging_.data(), staging_.size());
  }

  template <class T>
  void broadcast(T* values, index_t count) {
    if (!needs_staging()) return ranks_->broadcast(values, bytes<T>(count));
    staging_.resize(bytes<T>(count));
    backend<Exec>::copy(exec_, staging_.data(), values, staging_.size());
    ranks_->broadcast(staging_.data(), staging_.size());
    backend<Exec>::copy(exec_, values, staging_.data(), staging_.size());
  }

  // The rest take the host's memory, and wait.

  template <class T>
  void all_gather_on_host(std::vector<T>& all) const {
    const index_t count = std::ssize(all) / size();
    lend(all, [&](T* data) { ranks_->all_gather(data, bytes<T>(count)); });
  }

  template <class T>
  void broadcast_on_host(std::vector<T>& values) const {
    lend(values, [&](T* data) { ranks_->broadcast(data, bytes<T>(std::ssize(values))); });
  }

  std::vector<std::string> all_gather_text(const std::string& own) const {
    const auto ranks = static_cast<std::size_t>(size());
    const auto me = static_cast<std::size_t>(rank());
    std::vector<std::uint64_t> lengths(ranks, own.size());
    all_gather_on_host(lengths);
    std::size_t longest = 1;
    for (const std::uint64_t length : lengths) longest = length > longest ? length : longest;

    std::vector<char> letters(ranks * longest);
    own.copy(&letters[me * longest], own.size());
    all_gather_on_host(letters);
    std::vector<std::string> texts;
    for (std::size_t i = 0; i < ranks; ++i) texts.emplace_back(&letters[i * longest], lengths[i]);
    return texts;
  }

 private:
  bool needs_staging() const { return !backend<Exec>::is_host_memory && ranks_->is_on_host; }

  template <class T>
  static std::size_t bytes(index_t count) {
    return static_cast<std::size_t>(count) * sizeof(T);
  }

  // Calls f(data) with the values in memory that the transport can reach.
  template <class T, class F>
  void lend(std::vector<T>& values, const F& f) const {
    if (backend<Exec>::is_host_memory || ranks_->is_on_host) {
      f(values.data());
    } else {
      const std::size_t size = bytes<T>(std::ssize(values));
      void* const staged = on_device_.shaped({static_cast<index_t>(size)}).data();
      backend<Exec>::copy(exec_, staged, values.data(), size);
      f(static_cast<T*>(staged));
      backend<Exec>::copy(exec_, values.data(), staged, size);
    }
  }

  std::unique_ptr<any_transport> ranks_;
  Exec exec_;
  std::vector<std::byte> staging_;
  mutable buffer<std::byte, Exec> on_device_;  // kept, because freeing it would wait for the device
};

}  // namespace detail
}  // namespace lowprec
