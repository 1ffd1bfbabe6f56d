// A model's shape, from transformers' config.json.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace finetune {

struct model_config {
  enum class family { gpt2, llama, gemma };

  family type;
  std::int64_t vocabulary;
  std::int64_t blocks;
  std::int64_t width;
  std::int64_t heads;
  std::int64_t key_heads;
  std::int64_t head_width;
  std::int64_t mlp_width;
  std::int64_t max_positions;
  float eps;
  bool ties_head;
  float attention_dropout;

  // GPT-2's.
  float embedding_dropout = 0;
  float residual_dropout = 0;

  // Llama's and Gemma's.
  bool qkv_bias = false;
  bool output_bias = false;
  bool mlp_bias = false;
  std::optional<std::int64_t> padding_token{};
  std::vector<float> frequencies{};
  bool has_qk_norm = false;

  // Gemma's. A local block attends within the window, and has its own rotary frequencies.
  std::optional<float> attention_scale{};
  std::int64_t window = 0;
  std::vector<std::int64_t> local_blocks{};
  std::vector<float> local_frequencies{};

  std::int64_t query_width() const { return heads * head_width; }
  std::int64_t key_width() const { return key_heads * head_width; }
  std::int64_t qkv_width() const { return query_width() + 2 * key_width(); }
};

// Throws for any setting that the models here do not implement.
model_config read_config(const std::string& path);

}  // namespace finetune
