// The batches of Adafactor and Muon. They take one parameter at a time, so that all share the same
// scratch memory.
#include <algorithm>
#include <cstddef>

#include "batch.hpp"

namespace lowprec::python {
namespace {

// A rule lays its moments out beside its scratch arrays, but here they are tensors of their own.
void adopt(adafactor::state& state, const std::vector<array>& moments) {
  if (!state.shape.is_vector) state.row_moments = data_of<float>(moments.front());
  state.column_moments = data_of<float>(moments.back());
}

void adopt(muon::state& state, const std::vector<array>& moments) {
  state.momentum_buffer = data_of<float>(moments.front());
}

// A scalar counts as a vector of one.
std::vector<index_t> extents_of(const array& given) {
  if (given.ndim() == 0) return {1};
  return {given.shape_ptr(), given.shape_ptr() + given.ndim()};
}

template <class Rule>
class whole_tensor_batch : public batch {
  using driver = detail::whole_tensor_driver<Rule>;
  using state = typename Rule::state;

 public:
  template <class Storage>
  whole_tensor_batch(const batch_options& options, const Rule& rule, Storage /*storage*/)
      : batch(options, type_of<Storage>()), rule_(rule), launch_(launch_stage<Storage>) {}

 private:
  static detail::tensor_record record_for(const stepped_parameter& parameter) {
    detail::tensor_record record{};
    record.name = detail::text_of("parameter ", parameter.stream);
    record.shape = extents_of(parameter.weights);
    record.size = parameter.size();
    return record;
  }

  void check_moments(const stepped_parameter& added) const override {
    if (added.size() == 0) return;
    require(is_contiguous(added.weights), "the weights are not contiguous");
    const detail::tensor_record record = record_for(added);
    tensor_memory memory(record.name, record.shape, record.size, record.splits, nullptr, nullptr);
    Rule::lay_out(memory);
    require(std::ranges::equal(added.moments, memory.saved_arrays(),
                               [](const array& given, const tensor_memory::saved_array& wanted) {
                                 return holds<float>(given) && is_contiguous(given) &&
                                        extents_of(given) == wanted.shape;
                               }),
            "a moment does not match its parameter");
  }

  void launch(std::span<const stepped_parameter> run, const launch_tables& tables) const override {
    index_t own_bytes = 0;
    index_t shared_bytes = 0;
    std::vector<detail::tensor_record> records;
    for (const stepped_parameter& each : run) {
      const detail::tensor_record& record = records.emplace_back(record_for(each));
      own_bytes = detail::larger(own_bytes, driver::state_bytes(record));
      shared_bytes = detail::larger(shared_bytes, driver::workspace_bytes(record));
    }
    // These are not cleared, so the pages that the moments would have had are never touched.
    const auto own = std::make_unique_for_overwrite<std::byte[]>(std::size_t(own_bytes));
    const auto shared = std::make_unique_for_overwrite<std::byte[]>(std::size_t(shared_bytes));

    std::vector<state> states(run.size());
    std::vector<detail::work_item> items;
    for (std::size_t i = 0; i < run.size(); ++i) {
      if (records[i].size == 0) continue;
      states[i] = driver::slot_in(own.get(), records[i], shared.get());
      adopt(states[i], run[i].moments);
      for (int stage = 0; stage <= Rule::stages; ++stage) {
        const auto [count, elements] = driver::work(stage, states[i], records[i]);
        items.clear();
        for (index_t item = 0; item < count; ++item) items.push_back({index_t(i), item});
        launch_(rule_, stage, tables, states.data(), {items.data(), count, elements / count});
        if constexpr (std::same_as<Rule, muon>) rule_.after(stage, torch_threads{}, states[i]);
      }
    }
  }

  // The update follows the last stage.
  template <class Storage>
  static void launch_stage(const Rule& rule, int stage, const launch_tables& tables,
                           const state* states, detail::work_span work) {
    using job = job_of<Storage, Rule>;
    using pass = detail::whole_tensor_pass<job, Rule>;
    const auto terms = detail::terms_at(rule, tables.state.steps);
    const pass own{tables.job<job>(rule, terms), states, work};
    if (stage == Rule::stages) return launch_update(own);
    lowprec::launch(torch_threads{}, work.count, work.mean_size,
                    detail::stage_kernel<pass>{own, stage});
  }

  Rule rule_;
  void (*launch_)(const Rule&, int, const launch_tables&, const state*, detail::work_span);
};

template <class Rule>
std::unique_ptr<batch> make_whole_tensor(const batch_options& options, const Rule& rule) {
  return with_storage(options, [&](auto storage) -> std::unique_ptr<batch> {
    return std::make_unique<whole_tensor_batch<Rule>>(options, rule, storage);
  });
}

}  // namespace

std::unique_ptr<batch> make_batch(const batch_options& options, const adafactor& rule) {
  return make_whole_tensor(options, rule);
}

std::unique_ptr<batch> make_batch(const batch_options& options, const muon& rule) {
  return make_whole_tensor(options, rule);
}

}  // namespace lowprec::python
