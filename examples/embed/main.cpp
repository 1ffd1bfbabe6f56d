// Does the tasks of embed.py, which come as lines of JSON, and answers each with a line.
#include <chrono>
#include <cmath>
#include <cstdint>
#include <exception>
#include <iostream>
#include <nlohmann/json.hpp>
#include <stdexcept>
#include <string>

#include "embed/siamese.hpp"

namespace embed {
namespace {

using json = nlohmann::json;

bool read_task(json& task) {
  std::string line;
  if (!std::getline(std::cin, line)) return false;
  task = json::parse(line);
  return true;
}

void answer(const json& details) {
  std::cout << details.dump(-1, ' ', false, json::error_handler_t::replace) << std::endl;
}

// The defaults are those of transformers' BertConfig.
bert_config config_of(const json& given) {
  const bert_config c{
      given.value("vocab_size", 30522),         given.value("max_position_embeddings", 512),
      given.value("type_vocab_size", 2),        given.value("hidden_size", 768),
      given.value("intermediate_size", 3072),   given.value("num_attention_heads", 12),
      given.value("num_hidden_layers", 12),     given.value("layer_norm_eps", 1e-12F),
      given.value("hidden_dropout_prob", 0.1F), given.value("attention_probs_dropout_prob", 0.1F)};
  if (c.heads < 1 || c.width % c.heads != 0)
    throw std::runtime_error("config.json: num_attention_heads must divide hidden_size");
  return c;
}

// BERT's pooler is no part of a sentence's embedding, but transformers expects to find it.
class unused_pooler {
 public:
  unused_pooler(const std::string& folder, lp::index_t width)
      : width_(lp::list_tensors(folder).contains("pooler.dense.weight") ? width : 0) {}

  void list_state(lp::state_list& state) {
    if (width_ == 0) return;
    state.add(lp::named("pooler.dense.weight", weight_.shaped({width_, width_})),
              lp::named("pooler.dense.bias", bias_.shaped({width_})));
  }

 private:
  lp::index_t width_;
  lp::buffer<float> weight_;
  lp::buffer<float> bias_;
};

template <class P>
class server {
 public:
  server(const json& job, const bert_config& config)
      : layout_{config.width},
        net_(config, job["lr"], job["seed"].get<std::uint64_t>(),
             lp::parallel{job["threads"].get<int>()}),
        pooler_(job["folder"], config.width) {
    // Through the optimizer, so that its master weights get every digit of the file's.
    const auto report = lp::load(job["folder"].get<std::string>(),
                                 lp::rearranged(layout_, net_.optimizer, pooler_));
    for (const std::string& name : report.unused) {
      if (name.starts_with("encoder."))
        throw std::runtime_error("the model has " + name + ", but config.json has no place for it");
    }
  }

  void serve() {
    answer({{"runs_on", lp::instruction_set()}});
    for (json task; read_task(task);) answer(perform(task));
  }

  // For a comparison with another library.
  void list_state(lp::state_list& state) {
    net_.model.weights.for_each_tensor(
        [&](const auto& each) { state.add(lp::named(each.name, each.gradient)); });
    state.add(lp::named("embeddings", latest_.anchors));
  }

 private:
  json perform(const json& task) {
    if (task["task"] == "train" || task["task"] == "evaluate") return run(task);
    const std::string path = task["folder"];
    if (task["task"] == "export gradients") {
      lp::export_weights(path, {.dtype = "F32"}, lp::rearranged(layout_, *this));
    } else {
      lp::export_weights(path, {.dtype = "F32"}, lp::rearranged(layout_, net_.optimizer, pooler_));
    }
    return json::object();
  }

  json run(const json& task) {
    const bool trains = task["task"] == "train";
    const padded_batch anchors(task["anchors"]);
    const padded_batch positives(task["positives"]);

    const auto start = std::chrono::steady_clock::now();
    latest_ = net_.run(anchors, positives, trains ? lp::phase::training : lp::phase::evaluation);
    if (trains) {
      if (const auto report = net_.optimizer.step({.clip_norm = 1}); report.stuck())
        throw std::runtime_error("the gradient of " + report.culprit() +
                                 " is not finite; try a lower --lr");
    }
    const std::chrono::duration<double, std::milli> time = std::chrono::steady_clock::now() - start;
    if (!std::isfinite(latest_.loss))
      throw std::runtime_error("the loss is not finite; try a lower --lr");
    return {{"loss", latest_.loss},
            {"correct", latest_.correct},
            {"pairs", anchors.sentences},
            {"ms", time.count()}};
  }

  hub_layout layout_;
  siamese<P> net_;
  unused_pooler pooler_;
  typename siamese<P>::outcome latest_{};
};

void serve() {
  json job;
  if (!read_task(job)) return;
  const bert_config config = config_of(job["config"]);
  if (job["precision"] == "fp32") return server<lp::fp32>(job, config).serve();
  if (job["precision"] == "mixed_bf16") return server<lp::mixed_bf16>(job, config).serve();
  server<lp::mixed_int8>(job, config).serve();
}

}  // namespace
}  // namespace embed

int main() {
  try {
    embed::serve();
    return 0;
  } catch (const std::exception& failure) {
    embed::answer({{"error", failure.what()}});
    return 1;
  }
}
