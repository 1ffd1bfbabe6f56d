#include "finetune/config.hpp"

#include <algorithm>
#include <cmath>
#include <fstream>
#include <nlohmann/json.hpp>
#include <numbers>
#include <stdexcept>
#include <string_view>
#include <utility>

#include "lowprec/lowprec.hpp"

namespace finetune {
namespace {

using json = nlohmann::json;

// The words of the settings that do not change what a causal language model computes in training:
// notes, and those for initialising, generating and other heads.
constexpr std::string_view bystanders =
    " architectures dtype torch_dtype transformers_version transformers.js_config is_llama_config"
    " initializer_range pretraining_tp use_cache gradient_checkpointing use_bfloat16 torchscript"
    " tf_legacy_loss chunk_size_feed_forward return_dict attn_implementation tokenizer_class n_ctx"
    " task_specific_params finetuning_task problem_type id2label label2id num_labels prefix"
    " max_length min_length do_sample early_stopping num_beams num_beam_groups diversity_penalty"
    " temperature top_k top_p typical_p repetition_penalty length_penalty no_repeat_ngram_size"
    " encoder_no_repeat_ngram_size bad_words_ids num_return_sequences return_dict_in_generate"
    " remove_invalid_values suppress_tokens begin_suppress_tokens is_decoder n_special"
    " predict_special_tokens reorder_and_upcast_attn sliding_window max_window_layers"
    " max_sequence_length cache_implementation ";

bool is_bystander(const std::string& key) {
  for (const char* start : {"_", "summary_", "output_", "unsloth"}) {
    if (key.starts_with(start)) return true;
  }
  return key.ends_with("_token_id") || bystanders.find(" " + key + " ") != std::string_view::npos;
}

// Each setting is taken once, so that what is left over can be refused.
class settings {
 public:
  settings(json all, std::string prefix) : left_(std::move(all)), prefix_(std::move(prefix)) {
    if (!left_.is_object()) throw std::runtime_error(prefix_ + "must be a JSON object");
  }

  bool has(const char* key) const { return left_.contains(key); }

  json take(const char* key, const json& by_default = nullptr) {
    json value = left_.value(key, json());
    left_.erase(key);
    return value.is_null() ? by_default : value;
  }

  std::int64_t count(const char* key, const json& by_default = nullptr) {
    const json value = take(key, by_default);
    if (!value.is_number_integer() || value < 1 || value > 1 << 24)
      refuse(key, value, "must be from 1 to 2^24");
    return value;
  }

  float number(const char* key, const json& by_default = nullptr) {
    const json value = take(key, by_default);
    if (!value.is_number() || value < 0 || value > 1e30)
      refuse(key, value, "must be a number from 0 up");
    return value;
  }

  bool flag(const char* key, bool by_default) { return one_of(key, {by_default, !by_default}); }

  // The first is the default.
  json one_of(const char* key, const std::vector<json>& implemented) {
    json value = take(key, implemented[0]);
    if (std::ranges::count(implemented, value) == 0)
      refuse(key, value, "lowprec implements only " + json(implemented).dump());
    return value;
  }

  void refuse_the_rest() const {
    for (const auto& each : left_.items()) {
      const json& value = each.value();
      const bool is_off = value.empty() || value == false;
      if (!is_off && !is_bystander(each.key()))
        refuse(each.key(), value, "lowprec does not implement that setting");
    }
  }

  [[noreturn]] void refuse(const std::string& key, const json& value,
                           const std::string& why) const {
    throw std::runtime_error(prefix_ + key + " is " + value.dump(-1, ' ', true).substr(0, 200) +
                             ", but " + (why.starts_with("must") ? "it " : "") + why);
  }

  const std::string& prefix() const { return prefix_; }

 private:
  json left_;
  std::string prefix_;
};

model_config read_gpt2(settings& given) {
  model_config config{};
  config.type = model_config::family::gpt2;
  config.vocabulary = given.count("vocab_size", 50257);
  config.blocks = given.count("n_layer", 12);
  config.width = given.count("n_embd", 768);
  config.key_heads = config.heads = given.count("n_head", 12);
  if (config.width % config.heads != 0) given.refuse("n_head", config.heads, "must divide n_embd");
  config.head_width = config.width / config.heads;
  config.mlp_width = given.count("n_inner", 4 * config.width);
  config.max_positions = given.count("n_positions", 1024);
  config.eps = given.number("layer_norm_epsilon", 1e-5);
  config.ties_head = given.flag("tie_word_embeddings", true);
  config.attention_dropout = given.number("attn_pdrop", 0.1);
  config.embedding_dropout = given.number("embd_pdrop", 0.1);
  config.residual_dropout = given.number("resid_pdrop", 0.1);
  given.one_of("activation_function", {"gelu_new", "gelu_pytorch_tanh", "gelu_fast"});
  given.one_of("scale_attn_weights", {true});
  return config;
}

// Llama 3 slows the pairs that turn less than `low` times in its first context, leaves those that
// turn more than `high` times, and blends in between.
void scale_as_llama3(settings& rope, std::vector<float>& frequencies) {
  const float factor = rope.number("factor");
  const float low = rope.number("low_freq_factor");
  const float high = rope.number("high_freq_factor");
  const auto context = static_cast<float>(rope.count("original_max_position_embeddings"));
  for (float& each : frequencies) {
    const float turns = context * each / (2 * std::numbers::pi_v<float>);
    const float kept = std::clamp((turns - low) / (high - low), 0.0F, 1.0F);
    each = (1 - kept) * each / factor + kept * each;
  }
}

std::vector<float> frequencies_of(settings rope, float default_theta, std::int64_t head_width) {
  const float theta = rope.number("rope_theta", default_theta);
  std::vector<float> frequencies = lowprec::nn::rotary_frequencies(head_width, theta);

  const json old_type = rope.one_of("type", {"default", "linear", "llama3"});
  const json type = rope.one_of("rope_type", {old_type, "default", "linear", "llama3"});
  if (type == "llama3") scale_as_llama3(rope, frequencies);
  const float factor = type == "linear" ? rope.number("factor") : 1;
  for (float& each : frequencies) each /= factor;
  rope.one_of("partial_rotary_factor", {1});
  rope.refuse_the_rest();
  return frequencies;
}

// transformers 5 has `parameters` where 4 has "rope_scaling", with "rope_theta" beside it.
std::vector<float> read_frequencies(settings& given, const json& parameters, float default_theta,
                                    std::int64_t head_width) {
  const json scaling = given.take("rope_scaling");
  const bool is_old = !scaling.empty();
  given.one_of("partial_rotary_factor", {1});
  return frequencies_of({is_old ? scaling : parameters,
                         given.prefix() + (is_old ? "rope_scaling." : "rope_parameters.")},
                        given.number("rope_theta", default_theta), head_width);
}

// All that Llama and its descendants share. `usual` has the family's defaults.
model_config read_decoder(settings& given, const json& usual) {
  model_config config{};
  config.vocabulary = given.count("vocab_size", usual.value("vocab_size", json()));
  config.blocks = given.count("num_hidden_layers");
  config.width = given.count("hidden_size");
  config.heads = given.count("num_attention_heads");
  config.key_heads = given.count("num_key_value_heads", usual.value("key_heads", config.heads));
  if (config.heads % config.key_heads != 0)
    given.refuse("num_key_value_heads", config.key_heads, "must divide num_attention_heads");
  config.head_width = given.count("head_dim", usual.value("head_dim", config.width / config.heads));
  config.mlp_width = given.count("intermediate_size");
  config.max_positions = given.count("max_position_embeddings", usual["positions"]);
  config.eps = given.number("rms_norm_eps", 1e-6);
  config.ties_head = given.flag("tie_word_embeddings", usual.value("ties_head", false));
  config.attention_dropout = given.number("attention_dropout", 0);
  // As an index in Python, it may count from the end.
  const json token =
      given.has("pad_token_id") ? given.take("pad_token_id") : usual.value("pad_token_id", json());
  if (token.is_number_integer())
    config.padding_token = token.get<std::int64_t>() + (token < 0 ? config.vocabulary : 0);
  return config;
}

model_config read_llama(settings& given, const std::string& type) {
  json usual{{"positions", type == "llama" ? 2048 : 32768}};
  if (type == "qwen3") usual["head_dim"] = 128;
  model_config config = read_decoder(given, usual);
  config.type = model_config::family::llama;
  config.output_bias = type != "qwen2" && given.flag("attention_bias", false);
  config.qkv_bias = type == "qwen2" || config.output_bias;
  config.mlp_bias = type == "llama" && given.flag("mlp_bias", false);
  config.has_qk_norm = type == "qwen3";
  config.frequencies = read_frequencies(given, given.take("rope_parameters", json::object()), 1e4F,
                                        config.head_width);
  given.one_of("hidden_act", {"silu", "swish"});
  for (const json& each : given.take("layer_types")) {
    if (each != "full_attention")
      given.refuse("layer_types", each, "lowprec implements only full_attention");
  }
  return config;
}

// Older files give only the period of the blocks that are not local.
std::vector<std::int64_t> read_local_blocks(settings& given, std::int64_t blocks) {
  const std::int64_t period = given.count("sliding_window_pattern", 6);
  const json types = given.take("layer_types");
  if (!types.is_null() && !(types.is_array() && std::ssize(types) == blocks))
    given.refuse("layer_types", types, "must have an entry for each block");
  std::vector<std::int64_t> local;
  for (std::int64_t i = 0; i < blocks; ++i) {
    const json usual = (i + 1) % period == 0 ? "full_attention" : "sliding_attention";
    const json& type = types.is_null() ? usual : types[static_cast<std::size_t>(i)];
    if (type == "sliding_attention") {
      local.push_back(i);
    } else if (type != "full_attention") {
      given.refuse("layer_types", type, "must be full_attention or sliding_attention");
    }
  }
  return local;
}

model_config read_gemma(settings& given) {
  model_config config = read_decoder(given, {{"vocab_size", 262208},
                                             {"key_heads", 4},
                                             {"head_dim", 256},
                                             {"positions", 131072},
                                             {"ties_head", true},
                                             {"pad_token_id", 0}});
  config.type = model_config::family::gemma;
  config.qkv_bias = config.output_bias = given.flag("attention_bias", false);
  config.has_qk_norm = true;
  config.attention_scale = 1 / std::sqrt(given.number("query_pre_attn_scalar", 256));
  config.window = given.count("sliding_window", 4096);
  config.local_blocks = read_local_blocks(given, config.blocks);
  given.one_of("hidden_activation", {"gelu_pytorch_tanh", "gelu_new"});

  const std::string prefix = given.prefix() + "rope_parameters.";
  settings rope(given.take("rope_parameters", json::object()), prefix);
  config.frequencies =
      read_frequencies(given, rope.take("full_attention", json::object()), 1e6F, config.head_width);
  config.local_frequencies =
      frequencies_of({rope.take("sliding_attention", json::object()), prefix},
                     given.number("rope_local_base_freq", 1e4), config.head_width);
  rope.refuse_the_rest();
  return config;
}

}  // namespace

model_config read_config(const std::string& path) {
  settings given(json::parse(std::ifstream(path)), "config.json: ");
  if (!given.has("model_type")) given.refuse("model_type", nullptr, "must name the model's family");
  const std::string type =
      given.one_of("model_type", {"gpt2", "llama", "qwen2", "qwen3", "gemma3_text"});
  model_config config = type == "gpt2"          ? read_gpt2(given)
                        : type == "gemma3_text" ? read_gemma(given)
                                                : read_llama(given, type);
  given.one_of("is_causal", {true});
  given.refuse_the_rest();
  return config;
}

}  // namespace finetune
