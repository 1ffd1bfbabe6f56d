// Saves and loads what objects list. The format is described in docs/checkpoints.md.
#pragma once

#include <filesystem>
#include <map>
#include <string>

#include "lowprec/interop/rearranged.hpp"
#include "lowprec/interop/safetensors/interface.hpp"

#if !defined(LOWPREC_KERNELS_HAVE_CHECKPOINTS)
#include "lowprec/interop/safetensors/exporter.hpp"
#include "lowprec/interop/safetensors/loader.hpp"
#endif

namespace lowprec {

/// Writes optimizers, layers, `named` values and your own objects to one safetensors file. If it
/// fails or is killed, an old file of that name stays whole.
template <class... Objects>
void save(const std::filesystem::path& path, Objects&&... objects) {
  detail::safetensors::save(path, [&](state_list state) { state.add(objects...); });
}

/// Writes only what PyTorch's `state_dict` has: weights under all of their names, and running
/// statistics. A path that does not end in `.safetensors` is a folder, as on the hub. It replaces
/// only what lowprec wrote, and if it fails or is killed, the old export stays whole.
template <class... Objects>
void export_weights(const std::filesystem::path& path, const export_options& options,
                    Objects&&... objects) {
  detail::safetensors::export_weights(path, options,
                                      [&](state_list state) { state.add(objects...); });
}

template <class First, class... Objects>
requires(!std::same_as<std::remove_cvref_t<First>, export_options>) void export_weights(
    const std::filesystem::path& path, First&& first, Objects&&... objects) {
  lowprec::export_weights(path, export_options{}, first, objects...);
}

/// Reads them back, converting where their types differ from the file's. If it refuses the file,
/// nothing has changed. The path may also be an index of shards, or a folder as on the hub.
template <class... Objects>
load_report load(const std::filesystem::path& path, Objects&&... objects) {
  return detail::safetensors::load(path, [&](state_list state) { state.add(objects...); });
}

/// What any safetensors file holds, by name. Only its header is read.
template <class OnDemand = void>
std::map<std::string, stored_tensor> list_tensors(const std::filesystem::path& path) {
  return detail::safetensors::list_tensors<OnDemand>(path);
}

}  // namespace lowprec
