// Tensors that a file has under other names, transposed, or in several parts.
#pragma once

#include <cstddef>
#include <cstring>
#include <functional>
#include <memory>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

#include "lowprec/core/state.hpp"

namespace lowprec {

/// Some rows of a tensor, which a file has as a tensor of their own.
struct stored_part {
  std::string name;
  extent rows;
};

/// How a file has one of an object's arrays.
struct stored_as {
  std::string name{};                ///< Empty for the object's own.
  bool transposed = false;           ///< For a matrix, or each part of one.
  std::vector<stored_part> parts{};  ///< In place of `name`. They are joined along the first axis.
};

namespace detail {

// For an array of matrices. Files take its pieces in order, and the host holds it whole meanwhile.
inline state_entry with_matrices_transposed(state_entry entry, index_t rows, index_t columns,
                                            std::vector<index_t> stored_shape) {
  const index_t size = entry.size();
  const auto bytes = [each = entry.kind.bytes](index_t count) {
    return static_cast<std::size_t>(count * each);
  };
  const auto whole = std::make_shared<std::vector<std::byte>>();
  // f(an element's place in the piece, its place in the whole)
  const auto pair_up = [=](index_t first, index_t count, const auto& f) {
    for (index_t i = first; i < first + count; ++i) {
      const index_t within = i % (rows * columns);
      f(bytes(i - first),
        whole->data() + bytes(i - within + within % rows * columns + within / rows));
    }
  };
  const auto move_whole = [=](const auto& move) {
    state_entry::for_each_piece(size, [&](index_t first, index_t count) {
      move(first, count, whole->data() + bytes(first));
    });
  };

  entry.read = [=, plain = entry.read](index_t first, index_t count, void* piece) {
    if (first == 0) whole->resize(bytes(size)), move_whole(plain);
    pair_up(first, count, [&](std::size_t place, const std::byte* own) {
      std::memcpy(static_cast<std::byte*>(piece) + place, own, bytes(1));
    });
    if (first + count == size) *whole = std::vector<std::byte>();
  };
  entry.write = [=, plain = entry.write](index_t first, index_t count, const void* piece) {
    whole->resize(bytes(size));
    pair_up(first, count, [&](std::size_t place, std::byte* own) {
      std::memcpy(own, static_cast<const std::byte*>(piece) + place, bytes(1));
    });
    if (first + count == size) move_whole(plain), *whole = std::vector<std::byte>();
  };
  entry.shape = std::move(stored_shape);
  entry.holds_filters = false;
  return entry;
}

inline state_entry rows_of(state_entry entry, index_t first_row, index_t rows) {
  const index_t offset = first_row * (entry.size() / entry.shape[0]);
  if (offset % entry.unit != 0)
    fail("rearranged", "the parts of '", entry.name, "' must have multiples of ", entry.unit,
         " elements");
  entry.read = [offset, all = entry.read](index_t first, index_t count, void* piece) {
    all(offset + first, count, piece);
  };
  entry.write = [offset, all = entry.write](index_t first, index_t count, const void* piece) {
    all(offset + first, count, piece);
  };
  if (!entry.is_converted)
    entry.data = static_cast<const std::byte*>(entry.data) + offset * entry.kind.bytes;
  entry.shape[0] = rows;
  // A part that the file lacks resets only its own rows. Every such array defaults to zeros.
  return entry.reset ? std::move(entry).or_zeros() : entry;
}

// Lists objects in a table of its own, then adds them to the outer one as the file stores them.
class rearranger {
 public:
  using layout = std::function<stored_as(const std::string&)>;

  rearranger(const layout& layout_of, state_table& outer) : layout_of_(layout_of), outer_(outer) {}

  template <class... Objects>
  void list(Objects&... objects) const {
    const auto own = std::make_shared<state_table>();
    own->is_loading = outer_.is_loading;
    own->is_exporting = outer_.is_exporting;
    own->seeks_masters = outer_.seeks_masters;
    own->masters = outer_.masters;
    own->look_up = [this](const std::string& name) {
      return outer_.shape_in_file(stored_name(name));
    };
    own->read_float = [this](const std::string& name) {
      return outer_.float_in_file(stored_name(name));
    };
    outer_.after_loading.emplace_back([own] { own->finish_loading(); });
    state_list(*own).add(objects...);
    hand_on(*own);
  }

 private:
  // A master or a moment has the name of its array, followed by a suffix that starts with '@'.
  static std::string owner_of(const std::string& name) { return name.substr(0, name.find('@')); }

  std::string stored_name(const std::string& name, std::size_t part = 0) const {
    const std::string owner = owner_of(name);
    if (owner.empty()) return name;
    const stored_as stored = layout_of_(owner);
    const std::string& given = part < stored.parts.size() ? stored.parts[part].name : stored.name;
    return given.empty() ? name : given + name.substr(owner.size());
  }

  void hand_on(const state_table& own) const {
    for (const auto& [key, each] : own.settings) outer_.add_setting(stored_name(key), each);
    for (const std::string& name : own.lacking) outer_.add_lacking(stored_name(name));
    for (const std::string& name : own.merged)
      outer_.merged.push_back(outer_.stored_name(stored_name(name)));
    for (const state_entry& entry : own.entries) {
      // A master or a moment is laid out as its weights are.
      const auto owner = own.places.find(owner_of(entry.name));
      const bool follows =
          owner != own.places.end() && own.entries[owner->second].shape == entry.shape;
      const stored_as stored = follows ? layout_of_(owner->first) : stored_as{};
      if (stored.parts.empty()) {
        add(entry, 0, stored.transposed);
        continue;
      }
      check_parts(entry, stored.parts);
      index_t first = 0;
      for (std::size_t i = 0; i < stored.parts.size(); first += stored.parts[i++].rows)
        add(rows_of(entry, first, stored.parts[i].rows), i, stored.transposed);
    }
  }

  static void check_parts(const state_entry& entry, const std::vector<stored_part>& parts) {
    index_t left = entry.shape.empty() ? -1 : entry.shape[0];
    for (const stored_part& part : parts)
      left = part.rows < 1 || part.rows > left ? -1 : left - part.rows;
    if (left != 0)
      fail("rearranged", "the rows of the parts of '", entry.name, "' do not add up to its shape ",
           list_text(entry.shape));
  }

  void add(state_entry entry, std::size_t part, bool is_transposed) const {
    if (is_transposed) {
      const std::vector<index_t> shape = entry.shape;
      if (shape.size() != 2)
        fail("rearranged", "cannot transpose '", entry.name, "', which has shape ",
             list_text(shape), " and is not a matrix");
      entry = with_matrices_transposed(std::move(entry), shape[0], shape[1], {shape[1], shape[0]});
    }
    entry.name = stored_name(entry.name, part);
    if (!entry.stand_in.empty()) entry.stand_in = stored_name(entry.stand_in, part);
    outer_.add(std::move(entry));
  }

  const layout& layout_of_;
  state_table& outer_;
};

template <class... Objects>
struct rearranged_objects {
  rearranger::layout layout_of;
  std::tuple<Objects...> objects;  // references, or views

  void list_state(state_list& state) {
    std::apply([&](auto&... each) { rearranger(layout_of, state.table()).list(each...); }, objects);
  }
};

}  // namespace detail

/// Stores the objects' arrays as another library does. `layout_of` takes the name of an array or
/// a layer, and returns a `stored_as`.
template <class... Objects>
auto rearranged(detail::rearranger::layout layout_of, Objects&&... objects) {
  return detail::rearranged_objects<Objects...>{std::move(layout_of),
                                                {std::forward<Objects>(objects)...}};
}

}  // namespace lowprec
