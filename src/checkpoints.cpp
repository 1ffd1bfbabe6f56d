#include "lowprec/interop/safetensors/exporter.hpp"
#include "lowprec/interop/safetensors/loader.hpp"

namespace lowprec::detail::safetensors {
template void save(const std::filesystem::path&, const lister&);
template void export_weights(const std::filesystem::path&, const export_options&, const lister&);
template load_report load(const std::filesystem::path&, const lister&);
template std::map<std::string, stored_tensor> list_tensors(const std::filesystem::path&);
}  // namespace lowprec::detail::safetensors
