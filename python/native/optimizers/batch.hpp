// One step of an optimizer over some of PyTorch's parameters.
//
// `lp::optimizer` owns its state, and has one rule for all groups. In PyTorch, the state is tensors
// that anybody may read or replace, and each group has its own rule. So a batch launches the same
// kernels over PyTorch's tensors. It lives for one step, and never holds an address that has moved.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <type_traits>
#include <vector>

#include "dlpack_views.hpp"
#include "torch_threads.hpp"

namespace lowprec::python {

// What the parameters of a batch have in common, beside their rule.
struct batch_options {
  std::string weight;  // the name of their type
  std::string update;
  std::string state;
  std::uint64_t seed;
  float gradient_factor;
  bool has_float_gradients;  // in place of the weights' type
};

struct stepped_parameter {
  std::uint64_t stream;  // of its noise
  array weights;
  array gradient;
  array count;  // of its steps
  array extra;  // a master or a compensation, if the update keeps one
  std::vector<array> moments;

  index_t size() const { return static_cast<index_t>(weights.size()); }
  double& steps() const { return *data_of<double>(count); }
};

// The tables of one launch, whose parameters all take the same step.
struct launch_tables {
  std::vector<detail::weight_slot> weights;
  std::vector<detail::gradient_slot> gradients;
  std::vector<detail::work_item> chunks;
  index_t elements = 0;
  const batch_options& options;
  detail::step_state state;

  launch_tables(std::span<const stepped_parameter> parameters, const batch_options& common);

  detail::gradient_table gradient_table() const {
    return {gradients.data(), options.has_float_gradients};
  }

  detail::work_span work() const {
    const index_t count = std::ssize(chunks);
    return {chunks.data(), count, elements / detail::larger(count, 1)};
  }

  template <class Job, class Rule>
  Job job(const Rule& rule, const detail::terms_of<Rule>& terms) const {
    return {weights.data(), gradient_table(), {rule, nullptr}, options.seed, &state, &terms};
  }
};

template <class Pass>
void launch_update(const Pass& pass) {
  constexpr index_t arrays = 4;  // w, g, m and v: a hint of the cost
  lowprec::launch(torch_threads{}, pass.work.count, arrays * pass.work.mean_size,
                  detail::update_kernel<Pass>{pass});
}

// What a batch must know of the type of its weights and their update.
struct storage_type {
  bool (*is_weight)(const array&);
  bool (*is_extra)(const array&);  // null if the update keeps none
  void (*norm)(const torch_threads&, detail::gradient_table, detail::work_span,
               detail::gradient_summary*);
};

template <class Storage>
using weight_of = std::remove_pointer_t<decltype(Storage::weights)>;

template <class Storage, class Rule>
using job_of = detail::update_job<Storage, weight_of<Storage>, Rule>;

template <class Storage>
constexpr storage_type type_of() {
  // PyTorch has few operations on unsigned words.
  using extra = std::conditional_t<std::is_integral_v<typename Storage::extra_type>, std::int16_t,
                                   typename Storage::extra_type>;
  return {holds<weight_of<Storage>>, Storage::keeps_extra ? holds<extra> : nullptr,
          detail::launch_norm<weight_of<Storage>, torch_threads>};
}

// Parameters of one group and one type.
class batch {
 public:
  batch(const batch_options& options, const storage_type& type);
  batch(const batch&) = delete;
  batch& operator=(const batch&) = delete;
  virtual ~batch() = default;

  // `state` is the count of steps, the update's extra if it keeps one, and the moments. It throws
  // unless the kernels can take every array as it is.
  void add(std::uint64_t stream, array weights, array gradient, std::vector<array> state);
  // The stream of the first parameter whose gradient is not finite.
  std::optional<std::uint64_t> find_non_finite() const;
  void update() const;

 protected:
  static void require(bool is_met, const char* complaint);
  static bool is_contiguous(const array& given);
  static bool has_strides(const array& given, const std::int64_t* strides);
  static bool is_laid_out_like(const array& given, const array& weights);

 private:
  virtual void check_moments(const stepped_parameter& added) const = 0;
  virtual void launch(std::span<const stepped_parameter> run,
                      const launch_tables& tables) const = 0;

  batch_options options_;
  storage_type type_;
  std::vector<stepped_parameter> parameters_;
};

// make(storage), for the storage that the options name.
template <class Make>
std::unique_ptr<batch> with_storage(const batch_options& options, const Make& make) {
  const auto of = [&]<class Weight>(Weight) -> std::unique_ptr<batch> {
    using detail::weight_storage;
    if (options.update == "master_copy") return make(weight_storage<master_copy, Weight>{});
    if (options.update == "kahan") return make(weight_storage<kahan, Weight>{});
    if (options.update == "direct_update") return make(weight_storage<direct_update, Weight>{});
    if (options.update == "stochastic_update")
      return make(weight_storage<stochastic_update, Weight>{});
    if constexpr (std::same_as<Weight, bfloat16>) {
      if (options.update == "split_master") return make(weight_storage<split_master, Weight>{});
    }
    throw nb::value_error(
        detail::text_of("'", options.update, "' is no update for ", options.weight, " weights")
            .c_str());
  };
  if (options.weight == "bfloat16") return of(bfloat16{});
  if (options.weight == "float16") return of(half{});
  return make(detail::weight_storage<direct_update, float>{});
}

// Adam and AdamW as one rule, so that they share their kernels.
struct any_adam : adamw {
  float coupled_decay;

  void check() const {
    adamw::check();
    detail::check_not_negative(name, "weight_decay", coupled_decay);
  }

  template <class Lane>
  LOWPREC_LANEWISE Lane apply(const Lane& weight, const Lane& gradient, Lane (&moment)[2],
                              const detail::bias_correction& correction) const {
    return adamw::apply(weight, lane::mul_add(weight, coupled_decay, gradient), moment, correction);
  }
};

std::unique_ptr<batch> make_batch(const batch_options& options, const sgd& rule);
std::unique_ptr<batch> make_batch(const batch_options& options, const any_adam& rule);
std::unique_ptr<batch> make_batch(const batch_options& options, const adafactor& rule);
std::unique_ptr<batch> make_batch(const batch_options& options, const muon& rule);

}  // namespace lowprec::python
