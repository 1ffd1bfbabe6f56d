// The batches of SGD and Adam.
#include <bit>
#include <cstddef>
#include <utility>

#include "batch.hpp"

namespace lowprec::python {
namespace {

template <class State, class Rule>
class elementwise_batch : public batch {
  using slot = detail::moment_storage<State>;
  using stored = typename slot::stored_type;

 public:
  template <class Storage>
  elementwise_batch(const batch_options& options, const Rule& rule, Storage /*storage*/)
      : batch(options, type_of<Storage>()), rule_(rule), launch_(launch_for<Storage>) {}

 private:
  std::size_t moments() const { return detail::uses_moments(rule_) ? Rule::moments : 0; }

  // Codes have no shape, so they are followed by the strides of the weights that they were for.
  void check_moments(const stepped_parameter& added) const override {
    const bool has_codes = std::same_as<State, block8> && moments() > 0;
    require(added.moments.size() == moments() + (has_codes ? 1 : 0),
            "the rule has another number of moments");
    for (const array& each : std::span(added.moments).first(moments())) {
      require(has_codes ? elements_of<stored>(each).size() == slot::stride_for(added.size())
                        : holds<stored>(each) && is_laid_out_like(each, added.weights),
              "a moment does not match its parameter");
    }
    if (!has_codes) return;
    const auto strides = elements_of<const std::int64_t>(added.moments.back());
    require(std::cmp_equal(strides.size(), added.weights.ndim()) &&
                has_strides(added.weights, strides.data()),
            "block8 moments are for another memory format");
  }

  void launch(std::span<const stepped_parameter> run, const launch_tables& tables) const override {
    std::vector<slot> slots;
    slots.reserve(run.size());
    for (const stepped_parameter& each : run)
      slots.push_back(moments() == 0 ? slot{} : slot_of(each));
    launch_(rule_, tables, slots.data());
  }

  // Kernels reach the second moment by a stride, which here leads into another tensor.
  static slot slot_of(const stepped_parameter& parameter) {
    const auto address = [](const array& each) { return std::bit_cast<index_t>(each.data()); };
    slot found = slot::in(static_cast<stored*>(parameter.moments.front().data()), parameter.size());
    found.stride =
        (address(parameter.moments[Rule::moments - 1]) - address(parameter.moments.front())) /
        index_t{sizeof(stored)};
    return found;
  }

  template <class Storage>
  static void launch_for(const Rule& rule, const launch_tables& tables, const slot* slots) {
    using job = job_of<Storage, Rule>;
    const auto terms = detail::terms_at(rule, tables.state.steps);
    launch_update(detail::elementwise_pass<job, State, Rule>{tables.job<job>(rule, terms), slots,
                                                             tables.work()});
  }

  Rule rule_;
  void (*launch_)(const Rule&, const launch_tables&, const slot*);
};

template <class Rule>
std::unique_ptr<batch> make_elementwise(const batch_options& options, const Rule& rule) {
  return with_storage(options, [&](auto storage) -> std::unique_ptr<batch> {
    if (options.state == "block8")
      return std::make_unique<elementwise_batch<block8, Rule>>(options, rule, storage);
    if (options.state == "bfloat16")
      return std::make_unique<elementwise_batch<bfloat16, Rule>>(options, rule, storage);
    return std::make_unique<elementwise_batch<float, Rule>>(options, rule, storage);
  });
}

}  // namespace

std::unique_ptr<batch> make_batch(const batch_options& options, const sgd& rule) {
  return make_elementwise(options, rule);
}

std::unique_ptr<batch> make_batch(const batch_options& options, const any_adam& rule) {
  return make_elementwise(options, rule);
}

}  // namespace lowprec::python
