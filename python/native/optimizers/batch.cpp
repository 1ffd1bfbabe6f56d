#include "batch.hpp"

#include <algorithm>
#include <bit>
#include <cstddef>
#include <utility>

namespace lowprec::python {
namespace {

bool has_memory(const array& given) { return given.data() != nullptr || given.size() == 0; }

// Whether the elements fill one range of memory, with the axes in any order.
bool is_dense(const array& given) {
  for (std::size_t covered = 1; covered < given.size();) {
    std::size_t axis = 0;
    while (axis < given.ndim() &&
           (given.shape(axis) == 1 || std::cmp_not_equal(given.stride(axis), covered)))
      ++axis;
    if (axis == given.ndim()) return false;
    covered *= given.shape(axis);
  }
  return true;
}

detail::byte_range range_of(const array& dense) {
  return {std::bit_cast<index_t>(dense.data()), static_cast<index_t>(dense.nbytes())};
}

}  // namespace

launch_tables::launch_tables(std::span<const stepped_parameter> parameters,
                             const batch_options& common)
    : options(common) {
  static std::int64_t no_missed_steps = 0;  // only read
  for (const stepped_parameter& each : parameters) {
    for (index_t chunk = 0; chunk * detail::chunk_size < each.size(); ++chunk)
      chunks.push_back({std::ssize(weights), chunk});
    weights.push_back({each.weights.data(), each.extra.is_valid() ? each.extra.data() : nullptr,
                       each.stream, &no_missed_steps});
    gradients.push_back({each.gradient.data(), each.size()});
    elements += each.size();
  }
}

batch::batch(const batch_options& options, const storage_type& type)
    : options_(options), type_(type) {}

void batch::add(std::uint64_t stream, array weights, array gradient, std::vector<array> state) {
  const bool keeps_extra = type_.is_extra != nullptr;
  const std::ptrdiff_t first_moment = keeps_extra ? 2 : 1;
  require(std::ssize(state) >= first_moment, "a parameter's state is incomplete");
  require(has_memory(weights) && has_memory(gradient) && std::ranges::all_of(state, has_memory),
          "a tensor's storage is not allocated");
  stepped_parameter added{stream,
                          std::move(weights),
                          std::move(gradient),
                          state[0],
                          keeps_extra ? state[1] : array(),
                          {state.begin() + first_moment, state.end()}};
  require(type_.is_weight(added.weights) && is_dense(added.weights), "the weights are not dense");
  require((options_.has_float_gradients ? holds<float> : type_.is_weight)(added.gradient) &&
              is_laid_out_like(added.gradient, added.weights),
          "a gradient does not match its parameter");
  require(added.count.size() == 1 && added.steps() >= 0 && added.steps() < 0x1p53,
          "a parameter's 'step' is not a count");
  require(
      !keeps_extra || (type_.is_extra(added.extra) && is_laid_out_like(added.extra, added.weights)),
      "a master or a compensation does not match its parameter");
  check_moments(added);
  parameters_.push_back(std::move(added));
}

std::optional<std::uint64_t> batch::find_non_finite() const {
  const launch_tables tables(parameters_, options_);
  std::vector<detail::gradient_summary> summaries(tables.chunks.size());
  type_.norm(torch_threads{}, tables.gradient_table(), tables.work(), summaries.data());
  for (const detail::gradient_summary& each : summaries) {
    if (each.culprit != detail::no_culprit) return parameters_[each.culprit].stream;
  }
  return std::nullopt;
}

// A launch has one count of steps. Parameters that share memory are updated in turn, as in PyTorch.
void batch::update() const {
  for (auto begin = parameters_.begin(), end = begin; begin != parameters_.end(); begin = end) {
    const double steps = begin->steps();
    detail::address_set written;
    do {
      written.insert(range_of(end->weights));
      ++end->steps();
    } while (++end != parameters_.end() && end->steps() == steps &&
             !written.meets(range_of(end->weights)));
    launch_tables tables({begin, end}, options_);
    tables.state.steps = static_cast<std::int64_t>(steps) + 1;
    tables.state.latest.grad_scale[0] = options_.gradient_factor;
    launch({begin, end}, tables);
  }
}

void batch::require(bool is_met, const char* complaint) {
  if (!is_met) detail::fail("lowprec.torch", complaint);
}

bool batch::is_contiguous(const array& given) {
  std::size_t covered = 1;
  for (std::size_t axis = given.ndim(); axis-- > 0; covered *= given.shape(axis)) {
    if (given.shape(axis) > 1 && std::cmp_not_equal(given.stride(axis), covered)) return false;
  }
  return true;
}

// The stride of an axis of one element means nothing.
bool batch::has_strides(const array& given, const std::int64_t* strides) {
  for (std::size_t axis = 0; axis < given.ndim(); ++axis) {
    if (given.shape(axis) > 1 && given.stride(axis) != strides[axis]) return given.size() == 0;
  }
  return true;
}

bool batch::is_laid_out_like(const array& given, const array& weights) {
  return std::ranges::equal(std::span(given.shape_ptr(), given.ndim()),
                            std::span(weights.shape_ptr(), weights.ndim())) &&
         has_strides(given, weights.stride_ptr());
}

}  // namespace lowprec::python
