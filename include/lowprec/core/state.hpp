// What objects tell a checkpoint: a list of named arrays. Files are <lowprec/checkpoint.hpp>'s job.
#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>
#include <vector>

#include "lowprec/core/buffer.hpp"
#include "lowprec/core/executor.hpp"
#include "lowprec/core/tracked.hpp"
#include "lowprec/core/view.hpp"

namespace lowprec {
namespace detail {

// Enough of a number type for a file to name it.
struct number_kind {
  char family;  // 'f'loating, 'i'nteger, 'u'nsigned or 'b'oolean
  int bytes;
  int exponent_bits = 0;
  int mantissa_bits = 0;
  int bias = 0;
  int specials = 0;

  bool operator==(const number_kind&) const = default;
};

template <class T>
constexpr number_kind kind_of() {
  if constexpr (requires { typename T::format; }) {
    return {'f',
            sizeof(T),
            T::format::exponent_bits,
            T::format::mantissa_bits,
            T::format::bias,
            static_cast<int>(T::format::specials)};
  } else if constexpr (std::is_floating_point_v<T>) {
    return {'f', sizeof(T)};
  } else {
    static_assert(std::integral<T>,
                  "lowprec: a checkpoint takes objects with a member list_state(lp::state_list&), "
                  "and numbers or views of numbers under lp::named");
    return {std::same_as<T, bool> ? 'b' : (std::is_signed_v<T> ? 'i' : 'u'), sizeof(T)};
  }
}

// For arrays that no executor computes on.
struct host_memory {};

template <>
struct backend<host_memory> {
  static void copy(host_memory /*exec*/, void* target, const void* source, std::size_t bytes) {
    if (bytes > 0) std::memcpy(target, source, bytes);
  }
};

// Whether a float is finite and has no sign.
inline bool is_magnitude(const void* value) {
  return __builtin_bit_cast(std::uint32_t, *static_cast<const float*>(value)) < 0x7f800000U;
}

// Arrays pass through the host's memory in pieces of this many elements.
inline constexpr index_t piece_length = index_t{1} << 17;

struct state_entry {
  std::string name;
  number_kind kind;
  std::vector<index_t> shape;
  const void* data;  // tells one array from another
  // Between a piece of the array and the host's memory.
  std::function<void(index_t first, index_t count, void* piece)> read;
  std::function<void(index_t first, index_t count, const void* piece)> write;

  // Another name for the same values, which serves if this one is missing or has another type.
  std::string stand_in{};
  // For when the file has neither. Without it, that is an error.
  std::function<void()> reset{};
  bool resets_for_another_shape = false;
  // Whether a file's value, already in this entry's type, may be loaded.
  bool (*admits)(const void* value) = nullptr;
  bool is_converted = false;   // `data` holds it in another form
  bool holds_filters = false;  // K, R, S, C, which PyTorch stores as K, C, R, S

  template <class T, class Exec>
  static state_entry of(std::string name, const Exec& exec, T* data,
                        std::vector<index_t> shape = {}) {
    using value = std::remove_const_t<T>;
    return of(std::move(name), exec, const_cast<value*>(data), kind_of<value>(), std::move(shape));
  }

  template <class Exec>
  [[gnu::noinline]] static state_entry of(std::string name, const Exec& exec, void* data,
                                          number_kind kind, std::vector<index_t> shape) {
    const auto bytes = [kind](index_t count) {
      return static_cast<std::size_t>(count * kind.bytes);
    };
    auto* const first_byte = static_cast<std::byte*>(data);
    return {std::move(name),
            kind,
            std::move(shape),
            data,
            [=](index_t first, index_t count, void* piece) {
              backend<Exec>::copy(exec, piece, first_byte + bytes(first), bytes(count));
            },
            [=](index_t first, index_t count, const void* piece) {
              backend<Exec>::copy(exec, first_byte + bytes(first), piece, bytes(count));
            }};
  }

  // An array of `T` that is kept in another form. `convert(first, count, source, target)` takes a
  // piece from `source` or gives it to `target`, whichever is not null, in the executor's memory.
  template <class T, class Exec, class Convert>
  static state_entry converted(std::string name, const Exec& exec, const void* data,
                               std::vector<index_t> shape, const Convert& convert) {
    state_entry entry{std::move(name),
                      kind_of<T>(),
                      std::move(shape),
                      data,
                      [=](index_t first, index_t count, void* piece) {
                        buffer<T, Exec> staged(count, exec);
                        convert(first, count, nullptr, staged.data());
                        staged.copy_to(static_cast<T*>(piece), count);
                      },
                      [=](index_t first, index_t count, const void* piece) {
                        const auto staged = copied(exec, static_cast<const T*>(piece), count);
                        convert(first, count, staged.data(), nullptr);
                      }};
    entry.is_converted = true;
    return entry;
  }

  index_t size() const {
    index_t count = 1;
    for (const index_t length : shape) count *= length;
    return count;
  }

  // f(first, count)
  template <class F>
  static void for_each_piece(index_t size, const F& f) {
    for (index_t first = 0; first < size; first += piece_length) {
      f(first, smaller(size - first, piece_length));
    }
  }

  LOWPREC_DETAIL_ON_DEMAND
  [[gnu::noinline]] state_entry laid_out_as(const void* weights) && {
    const shared_record owner = record_of(weights);
    holds_filters = shape.size() == 4 && owner && owner->holds_filters;
    return std::move(*this);
  }

  // For an array of floats, each of which becomes `f` of the file's.
  template <class F>
  state_entry loaded_through(const F& f) && {
    write = [plain = write, f](index_t first, index_t count, const void* piece) {
      const auto* const stored = static_cast<const float*>(piece);
      std::vector<float> values(stored, stored + count);
      for (float& each : values) each = f(each);
      plain(first, count, values.data());
    };
    return std::move(*this);
  }

  state_entry or_from(std::string other_name) && {
    stand_in = std::move(other_name);
    return std::move(*this);
  }

  LOWPREC_DETAIL_ON_DEMAND
  [[gnu::noinline]] state_entry or_else(std::function<void()> instead) && {
    reset = std::move(instead);
    return std::move(*this);
  }

  LOWPREC_DETAIL_ON_DEMAND
  [[gnu::noinline]] state_entry or_zeros() && {
    reset = [write = write, size = size(), bytes = kind.bytes] {
      const std::vector<std::byte> zeros(
          static_cast<std::size_t>(smaller(size, piece_length) * bytes));
      for_each_piece(size,
                     [&](index_t first, index_t count) { write(first, count, zeros.data()); });
    };
    return std::move(*this);
  }

  state_entry checked_by(bool (*check)(const void*)) && {
    admits = check;
    return std::move(*this);
  }

  // A counter: zero if it is missing, and far from overflowing.
  LOWPREC_DETAIL_ON_DEMAND
  [[gnu::noinline]] state_entry as_count() && {
    return std::move(*this).or_zeros().checked_by([](const void* value) {
      return *static_cast<const std::uint64_t*>(value) <= std::uint64_t{largest_span};
    });
  }
};

template <class Object, class Exec>
struct named_object {
  std::string name;
  Object object;  // a reference, or a view
  Exec exec;
};

using renaming = std::function<std::string(const std::string&)>;

template <class Object>
struct renamed_object {
  renaming rename;
  Object object;
};

// All that a save or a load goes through.
struct state_table {
  bool is_loading = false;
  // The shape of a tensor in the file that is being loaded, or null.
  std::function<const std::vector<index_t>*(const std::string&)> look_up = [](const std::string&) {
    return nullptr;
  };
  // Its value, if it is one float.
  std::function<std::optional<float>(const std::string&)> read_float;
  // From an object's own name for an array to the file's.
  renaming stored_name = [](const std::string& name) { return name; };
  std::vector<state_entry> entries;
  std::map<std::string, std::size_t> places;
  std::map<std::string, std::string> labels;  // which a file must agree with
  std::vector<std::function<void()>> after_loading;
  std::vector<std::function<void()>> unless_loaded;  // takes back the room that objects have made

  state_table() = default;
  state_table(const state_table&) = delete;
  state_table& operator=(const state_table&) = delete;
  ~state_table() {
    for (const auto& undo : unless_loaded) undo();
  }

  void finish_loading() {
    unless_loaded.clear();
    for (const auto& finish : after_loading) finish();
  }

  const std::vector<index_t>* shape_in_file(const std::string& name) const {
    return look_up(stored_name(name));
  }
  bool is_in_file(const std::string& name) const { return shape_in_file(name) != nullptr; }
  std::optional<float> float_in_file(const std::string& name) const {
    return read_float(stored_name(name));
  }

  std::string_view operation() const { return is_loading ? "load" : "save"; }

  // A layer and its optimizer both list the weights, which are stored once.
  LOWPREC_DETAIL_ON_DEMAND
  [[gnu::noinline]] void add(state_entry entry) {
    entry.name = stored_name(entry.name);
    if (!entry.stand_in.empty()) entry.stand_in = stored_name(entry.stand_in);
    const auto [place, is_new] = places.emplace(entry.name, entries.size());
    if (is_new) return entries.push_back(std::move(entry));
    state_entry& known = entries[place->second];
    if (known.data != entry.data || known.kind != entry.kind || known.shape != entry.shape) {
      fail(operation(), "two different arrays are named '", entry.name,
           "'; give their owners prefixes with lp::named");
    }
    if (!entry.reset) known.reset = nullptr;
  }

  // A load may take them from a master instead, and counts as a write.
  LOWPREC_DETAIL_ON_DEMAND
  [[gnu::noinline]] void add_weights(state_entry entry) {
    const void* const data = entry.data;
    std::string master = entry.name + "@master";
    add(std::move(entry).or_from(std::move(master)).laid_out_as(data));
    if (const shared_record owner = record_of(data))
      after_loading.emplace_back([owner] { ++owner->version; });
  }
};

}  // namespace detail

/// Gives a name to a number or a view, or a prefix to all that an object stores. A view that is not
/// in the host's memory needs its executor.
template <class Object, class Exec = serial>
auto named(std::string name, Object&& object, const Exec& exec = {}) {
  return detail::named_object<Object, Exec>{std::move(name), std::forward<Object>(object), exec};
}

/// Stores an object's arrays under other names: `rename` takes each of its own, and returns the
/// file's.
template <class Object>
auto renamed(detail::renaming rename, Object&& object) {
  return detail::renamed_object<Object>{std::move(rename), std::forward<Object>(object)};
}

/// What a class of yours is handed by `save` and `load`, if it has a member `void
/// list_state(lp::state_list& state) { state.add(fc1, fc2, lp::named("epoch", epoch)); }`
class state_list {
 public:
  explicit state_list(detail::state_table& table) : table_(table) {}

  template <class... Objects>
  void add(Objects&&... objects) {
    (add_one(objects), ...);
  }

  /// For the library's own classes.
  detail::state_table& table() const { return table_; }

 private:
  template <class Object>
  static constexpr bool lists_state = requires(std::remove_cvref_t<Object>& object,
                                               state_list& list) {
    object.list_state(list);
  };

  void check_writable(bool is_const, std::string_view name) const {
    if (is_const && table_.is_loading) detail::fail("load", "'", name, "' is const or a temporary");
  }

  // Saving only reads, so it may take what is const.
  template <class Object>
  void add_one(Object& object) requires lists_state<Object> {
    check_writable(std::is_const_v<Object>, "an object");
    const_cast<std::remove_const_t<Object>&>(object).list_state(*this);
  }

  template <class Object>
  void add_renamed(const detail::renaming& rename, Object& object) {
    const detail::renaming outer = table_.stored_name;
    table_.stored_name = [&](const std::string& name) { return outer(rename(name)); };
    add_one(object);
    table_.stored_name = outer;
  }

  template <class Object>
  void add_one(const detail::renamed_object<Object>& item) {
    add_renamed(item.rename, item.object);
  }

  template <class Object, class Exec>
  void add_one(const detail::named_object<Object, Exec>& item) {
    using plain = std::remove_cvref_t<Object>;
    if constexpr (lists_state<Object> || requires { item.object.rename; }) {
      add_renamed([&](const std::string& name) { return item.name + "." + name; }, item.object);
    } else if constexpr (requires { plain::rank; }) {
      add_array(item.name, item.object, item.exec);
    } else if constexpr (requires { item.object.executor(); }) {
      add_array(item.name, view(item.object), item.object.executor());
    } else if constexpr (detail::viewable_range<plain&>) {
      add_array(item.name, view(item.object), item.exec);
    } else {
      check_writable(std::is_const_v<std::remove_reference_t<decltype((item.object))>>, item.name);
      table_.add(detail::state_entry::of(item.name, item.exec, &item.object));
    }
  }

  template <class Object>
  void add_one(Object& /*object*/) requires(!lists_state<Object> &&
                                            !requires(Object o) { o.object; }) {
    static_assert(sizeof(Object) == 0,
                  "lowprec: this has no member list_state(lp::state_list&); a number or a view "
                  "goes under lp::named");
  }

  template <class T, std::size_t Rank, class Exec>
  void add_array(const std::string& name, const array_view<T, Rank>& array, const Exec& exec) {
    check_writable(std::is_const_v<T>, name);
    if (!array.is_contiguous()) detail::fail(table_.operation(), "'", name, "' must be contiguous");
    table_.add_weights(
        detail::state_entry::of(name, exec, array.data(), {array.shape(), array.shape() + Rank}));
  }

  detail::state_table& table_;
};

}  // namespace lowprec
