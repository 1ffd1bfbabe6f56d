// What objects tell a checkpoint: a list of named arrays. Files are <lowprec/checkpoint.hpp>'s job.
#pragma once

#include <algorithm>
#include <cstddef>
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
#include "lowprec/core/state_entry.hpp"
#include "lowprec/core/view.hpp"

namespace lowprec {
namespace detail {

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

// The masters that an export can take in place of weights.
struct master_list {
  std::map<const void*, master_source> listed;  // by their weights

  // That of a listed optimizer, or else of the one that trains their layer, or null.
  LOWPREC_DETAIL_ON_DEMAND
  LOWPREC_DETAIL_SETUP const master_source* find(const void* weights, index_t size) const {
    const auto found = listed.find(weights);
    if (found != listed.end() && found->second.size == size) return &found->second;
    const auto owner = parameter_at(weights);
    if (!owner) return nullptr;
    for (const auto& each : owner->masters) {
      const auto alive = each.lock();
      if (alive && alive->weights == weights && alive->size == size) return alive.get();
    }
    return nullptr;
  }
};

// All that a save or a load goes through.
struct state_table {
  bool is_loading = false;
  bool is_exporting = false;
  // An export lists its objects twice. The first time, it keeps only the optimizers' masters.
  bool seeks_masters = false;
  master_list* masters = nullptr;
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
  std::map<std::string, layer_setting> settings;  // which a file's metadata must agree with
  std::vector<std::string> lacking;               // parameters that layers were built without
  std::vector<std::string> merged;  // adapters that an export has added to their weights
  std::vector<std::function<void()>> after_loading;
  std::vector<std::function<void()>> unless_loaded;  // takes back the room that objects have made

  state_table() = default;
  state_table(const state_table&) = delete;
  state_table& operator=(const state_table&) = delete;
  LOWPREC_DETAIL_SETUP ~state_table() {
    for (const auto& undo : unless_loaded) undo();
  }

  void finish_loading() {
    unless_loaded.clear();
    for (const auto& finish : after_loading) finish();
  }

  const std::vector<index_t>* shape_in_file(const std::string& name) const {
    return look_up(stored_name(name));
  }
  LOWPREC_DETAIL_SETUP bool is_in_file(const std::string& name) const {
    return shape_in_file(name) != nullptr;
  }
  std::optional<float> float_in_file(const std::string& name) const {
    return read_float(stored_name(name));
  }

  std::string_view operation() const {
    if (is_exporting) return "export_weights";
    return is_loading ? "load" : "save";
  }

  // Layers without weights may share a name. If they disagree, the setting is left empty.
  LOWPREC_DETAIL_ON_DEMAND
  LOWPREC_DETAIL_SETUP void add_setting(const std::string& key, const layer_setting& setting) {
    std::string& known = settings.emplace(stored_name(key), setting).first->second.value;
    if (known != setting.value) known.clear();
  }

  // A file that has this parameter is for another layer.
  LOWPREC_DETAIL_SETUP void add_lacking(const std::string& name) {
    if (is_loading) lacking.push_back(stored_name(name));
  }

  // A layer and its optimizer both list the weights, which are stored once.
  LOWPREC_DETAIL_ON_DEMAND
  LOWPREC_DETAIL_SETUP void add(state_entry entry) {
    if (seeks_masters) return;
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

  // An export takes their master instead, as a load may. A load counts as a write.
  LOWPREC_DETAIL_ON_DEMAND
  LOWPREC_DETAIL_SETUP void add_weights(state_entry entry) {
    const void* const data = entry.data;
    if (entry.stand_in.empty()) entry.stand_in = entry.name + "@master";
    if (const master_source* master = is_exporting ? masters->find(data, entry.size()) : nullptr) {
      entry.kind = kind_of<float>();
      entry.read = master->read;
      entry.is_converted = true;
    }
    const shared_record memory = record_of(data);
    const parameter_record* const owner = memory ? memory->parameter.get() : nullptr;
    if (memory) after_loading.emplace_back([memory] { memory->note_write(); });
    if (owner != nullptr) {
      for (const auto& [key, each] : owner->settings) add_setting(entry.name + "@" + key, each);
    }
    add(std::move(entry).laid_out_as(owner));
  }

  // Weights that have all of these names. `save` stores them under the first, an export under
  // each, and a load takes any.
  LOWPREC_DETAIL_ON_DEMAND
  LOWPREC_DETAIL_SETUP void add_tied_weights(state_entry entry,
                                             const std::vector<std::string>& names) {
    if (is_exporting) return add_weights(std::move(entry));
    // So that the loader compares the names that a file has. `add` drops the repeats.
    if (is_in_file(entry.name)) add_weights(entry);
    const auto stored = std::find_if(names.begin(), names.end(),
                                     [&](const std::string& name) { return is_in_file(name); });
    entry.name = names[0];
    if (stored != names.end() && stored != names.begin()) entry.stand_in = *stored;
    add_weights(std::move(entry));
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
    if (is_const && table_.is_loading)
      detail::fail("load", "'", name, "' is const or a temporary, so it cannot be loaded into");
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
                  "lowprec: a checkpoint cannot store this object, because it has no member "
                  "list_state(lp::state_list&); "
                  "wrap a number or a view in lp::named");
  }

  template <class T, std::size_t Rank, class Exec>
  void add_array(const std::string& name, const array_view<T, Rank>& array, const Exec& exec) {
    check_writable(std::is_const_v<T>, name);
    if (!array.is_contiguous()) detail::fail(table_.operation(), "'", name, "' must be contiguous");
    table_.add_weights(
        detail::state_entry::of(name, exec, array.data(), {array.shape(), array.shape() + Rank}));
  }

  template <class Packed, class Exec>
  void add_array(const std::string& name, const Packed& array, const Exec& exec) {
    static_assert(
        requires { array.bytes(); },
        "lowprec: a checkpoint cannot store a scaled view; give its values and its scales an "
        "lp::named each, or use an lp::block_matrix");
    check_writable(std::is_const_v<typename Packed::element_type>, name);
    table_.add(detail::state_entry::packed(name, exec, array.bytes().data(),
                                           detail::kind_of<typename Packed::value_type>(),
                                           {array.shape(), array.shape() + Packed::rank}));
  }

  detail::state_table& table_;
};

}  // namespace lowprec
