// finetune JOB.json: performs one task for the Python front end, and answers in JSON.
#include <csignal>
#include <cstdlib>
#include <fstream>
#include <iostream>
#include <vector>

#include "common/outputs.hpp"
#include "finetune/fitting.hpp"
#include "finetune/run.hpp"

namespace finetune {
namespace {

// What changes the model's results and no tensor's shape, so that a checkpoint would load under
// another value.
json arithmetic_of(const model_config& config) {
  return {
      {"rope_theta or rotary scaling", config.frequencies},
      {"rope_theta of its local blocks", config.local_frequencies},
      {"sliding window", config.window},
      {"layer_types", config.local_blocks},
      {"query_pre_attn_scalar", config.attention_scale.value_or(0)},
      {"number of heads", {config.heads, config.key_heads}},
      {"epsilon in its norms", config.eps},
      {"tie_word_embeddings", config.ties_head},
      {"pad_token_id", config.padding_token.value_or(-1)},
      {"dropout", {config.attention_dropout, config.embedding_dropout, config.residual_dropout}}};
}

void describe(const model_config& config, bool has_adapters) {
  const bool is_gpt2 = config.type == model_config::family::gpt2;
  json tables = json::array({is_gpt2 ? "wte" : "embed_tokens"});
  if (!config.ties_head) tables.push_back("lm_head");
  json projections = json::array();
  for (std::int64_t block = 0; has_adapters && block < config.blocks; ++block) {
    for (const auto& [name, inputs, outputs] : projections_in(config, block))
      projections.push_back({name, block, inputs, outputs});
  }
  std::cout << json{{"vocabulary", config.vocabulary},
                    {"blocks", config.blocks},
                    {"max_positions", config.max_positions},
                    {"learns_positions", is_gpt2},
                    {"ties_head", config.ties_head},
                    {"tables", tables},
                    {"projections", projections},
                    {"arithmetic", arithmetic_of(config)}};
}

void check_paths(const json& job) {
  const auto path_of = [](const json& each) {
    return examples::input{each["flag"], each["path"].get<std::string>()};
  };
  std::vector<examples::input> inputs;
  std::vector<examples::output> outputs;
  for (const json& each : job["inputs"]) inputs.push_back(path_of(each));
  for (const json& each : job["outputs"])
    outputs.push_back({path_of(each), each["mark"], true, each["flag"] == "--out"});
  examples::check_outputs(outputs, inputs);
  std::cout << json();
}

void plan_memory(const json& job, const model_config& config) {
  const run_size asked = size_of(job, samples(job["tokens"], job["training"]),
                                 samples(job["tokens"], job["validation"]));
  const double budget = job["memory_budget"];
  const run_size size = fitted(config, asked, budget);
  if (bytes_needed(config, size) > budget) refuse_for_memory(config, asked, budget);
  std::cout << json{{"expected_mib", bytes_needed(config, size) / (1 << 20)},
                    {"recompute", size.recompute},
                    {"micro_batches", size.batches.micro_batches}};
}

void answer_prompts(const json& job, const model_config& config) {
  const hub_layout layout{config, job["lora"]};
  const auto model = make_learner(job, layout, false, examples::ranks(1));
  load_given_model(job, layout, *model);
  std::cout << generate(job, *model);
}

void perform(const json& job) {
  if (job["task"] == "check paths") return check_paths(job);
  const model_config config = read_config(job["config"]);
  if (job["task"] == "describe") {
    describe(config, job["base"] != "none");
  } else if (job["task"] == "check build") {
    maker_for(job);
    std::cout << json();
  } else if (job["task"] == "measure gpu memory") {
    std::cout << json(free_gpu_bytes(job["ranks"]));
  } else if (job["task"] == "plan memory") {
    plan_memory(job, config);
  } else if (job["task"] == "generate") {
    answer_prompts(job, config);
  } else {
    const examples::ranks team(job["ranks"]);
    run(job, config, team).train_and_save();
    team.finish();
  }
}

}  // namespace
}  // namespace finetune

int main(int argc, char** argv) {
  // A file that passes `ulimit -f` then fails as it would on a full disk.
  (void)std::signal(SIGXFSZ, SIG_IGN);
  try {
    if (argc != 2) throw std::runtime_error("start it with lowprec finetune");
    finetune::perform(nlohmann::json::parse(std::ifstream(argv[1])));
    return EXIT_SUCCESS;
  } catch (const std::exception& failure) {
    std::cerr << std::string("finetune: ") + failure.what() + '\n';
    return EXIT_FAILURE;
  }
}
