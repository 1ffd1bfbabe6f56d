// Checkpoints as other libraries lay them out.
#include <filesystem>
#include <fstream>
#include <numeric>
#include <vector>

#include "lowprec/checkpoint.hpp"
#include "support/files.hpp"
#include "support/gradients.hpp"

namespace {

std::vector<float> stored_values(const std::filesystem::path& path, const std::string& name,
                                 lp::index_t rows, lp::index_t columns) {
  std::vector<float> values(static_cast<std::size_t>(rows * columns));
  lp::load(path, lp::named(name, lp::view(values, rows, columns)));
  return values;
}

}  // namespace

TEST_CASE("tensors are renamed, joined and transposed on the way in and out, with their masters") {
  const test::temporary_file file;
  const std::vector<float> q = {1.001F, 2, 3};
  const std::vector<float> kv = {4, 7, 5, 8, 6, 9};
  lp::save(file.beside("theirs"), lp::named("q", lp::view(q, 3, 1)),
           lp::named("kv", lp::view(kv, 3, 2)));
  const auto layout = [](const std::string& /*name*/) {
    return lp::stored_as{.transposed = true, .parts = {{"q", 1}, {"kv", 2}}};
  };

  nn::linear<lp::mixed_bf16, test::executor> qkv("qkv", 3, 3, {.bias = false}, test::exec());
  lp::optimizer<lp::mixed_bf16, lp::adamw, test::executor> optimizer({}, {}, test::exec());
  qkv.add_to(optimizer);
  CHECK(lp::load(file.beside("theirs"), lp::rearranged(layout, qkv, optimizer)).unused.empty());
  CHECK(optimizer.get_weights("qkv.weight") == std::vector<float>{1.001F, 2, 3, 4, 5, 6, 7, 8, 9});

  const auto without_bystanders = [&](const std::string& name) {
    return name == "qkv" ? lp::stored_as{} : layout(name);
  };
  lp::save(file.beside("ours"), lp::rearranged(without_bystanders, qkv, optimizer));
  CHECK(stored_values(file.beside("ours"), "kv", 3, 2) == kv);
  CHECK(stored_values(file.beside("ours"), "q@master", 3, 1) == q);
  const auto too_short = [](const std::string& /*name*/) {
    return lp::stored_as{.parts = {{"q", 1}}};
  };
  CHECK_REFUSED("do not add up",
                lp::load(file.beside("theirs"), lp::rearranged(too_short, qkv.weight())));
}

TEST_CASE("a matrix of many pieces is transposed whole") {
  const test::temporary_file file;
  std::vector<float> values(std::size_t{700} * 300);
  std::iota(values.begin(), values.end(), 0.0F);
  const auto flipped = [](const std::string& /*name*/) {
    return lp::stored_as{.name = "t", .transposed = true};
  };
  lp::save(file.beside("file"),
           lp::rearranged(flipped, lp::named("w", lp::view(values, 700, 300))));
  CHECK(stored_values(file.beside("file"), "t", 300, 700)[299 * 700 + 5] == 5 * 300 + 299);
  std::vector<float> back(values.size());
  lp::load(file.beside("file"), lp::rearranged(flipped, lp::named("w", lp::view(back, 700, 300))));
  CHECK(back == values);
}

TEST_CASE("an export has PyTorch's state_dict, in one file or in shards that replace it") {
  const test::temporary_file file;
  nn::embedding<lp::fp32, test::executor> table("table", 5, 4, {}, test::exec());
  nn::linear<lp::fp32, test::executor> head("head", table.weight(), {.bias = false});
  nn::conv2d<lp::fp32, test::executor> conv("conv", 2, 1, {2, 2}, {.bias = false}, test::exec());
  nn::batch_norm<lp::fp32, test::executor> norm("norm", 2, {}, test::exec());
  const auto filter = test::values_of(conv.weight().values());
  const auto rows = test::values_of(table.weight().values());

  for (const lp::index_t limit : {1000, 90, 1000}) {
    lp::export_weights(file.beside("model"), {.max_shard_bytes = limit}, table, head, conv, norm);
    CHECK(std::filesystem::exists(file.beside("model/model.safetensors.index.json")) ==
          (limit == 90));
    CHECK(std::distance(std::filesystem::directory_iterator(file.beside("model")), {}) ==
          (limit == 90 ? 4 : 1));
    std::string names;
    for (const auto& each : lp::list_tensors(file.beside("model"))) names += each.first + " ";
    CHECK(names ==
          "conv.weight head.weight norm.bias norm.running_mean norm.running_var norm.weight "
          "table.weight ");
    table.weight().fill(0), conv.weight().fill(0);
    CHECK(lp::load(file.beside("model"), table, head, conv, norm).unused.empty());
    CHECK((test::values_of(conv.weight().values()) == filter &&
           test::values_of(head.weight().values()) == rows));
  }
  std::vector<float> stored(8);
  lp::load(file.beside("model"), lp::named("conv.weight", lp::view(stored, 1, 2, 2, 2)));
  CHECK((stored[1] == filter[2] && stored[4] == filter[1]));

  // Tied weights are saved once, and load under either name.
  lp::save(file.beside("once"), table, head);
  CHECK(!lp::list_tensors(file.beside("once")).contains("head.weight"));
  const std::vector<float> other(20, 3);
  lp::save(file.beside("head"), lp::named("head.weight", lp::view(other, 5, 4)));
  lp::load(file.beside("head"), table, head);
  CHECK(test::values_of(table.weight().values()) == other);
  lp::save(file.beside("both"), lp::named("head.weight", lp::view(other, 5, 4)),
           lp::named("table.weight", lp::view(rows, 5, 4)));
  CHECK_REFUSED("differ in the file", lp::load(file.beside("both"), table, head));
}

TEST_CASE("a bad index is refused by its cause") {
  const test::temporary_file file;
  const float one = 1;
  lp::save(file.beside("a"), lp::named("x", one));
  lp::save(file.beside("b"), lp::named("x", one), lp::named("y", one));
  const auto open = [&](const std::string& text) {
    std::ofstream(file.beside("model.safetensors.index.json")) << text;
    lp::list_tensors(file.beside("model.safetensors.index.json"));
  };
  CHECK_REFUSED("neither model.safetensors nor", lp::list_tensors(file.beside("")));
  CHECK_REFUSED("not JSON with a weight_map", open("{"));
  CHECK_REFUSED("not JSON with a weight_map", open(R"({"weight_map": ["a"]})"));
  CHECK_REFUSED("not JSON with a weight_map", open(R"({"weight_map": {"x": "a"}} and more)"));
  CHECK_REFUSED("not JSON with a weight_map", open(R"({"metadata": {"weight_map": {"x": "a"}}})"));
  CHECK_REFUSED("the shard of 'x' must be", open(R"({"weight_map": {"x": {"y": "a"}}})"));
  CHECK_NOTHROW(open(R"({"before": [{"y": 1}], "weight_map": {"x": "a"}, "after": {"y": "c"}})"));
  CHECK_REFUSED("nested deeper", open(std::string(100'000, '[')));
  CHECK_REFUSED("a file beside the index", open(R"({"weight_map": {"x": "../a"}})"));
  CHECK_REFUSED("puts 'y' in a, which has no such tensor", open(R"({"weight_map": {"y": "a"}})"));
  CHECK_REFUSED("'x' is in two shards", open(R"({"weight_map": {"x": "a", "y": "b"}})"));
  CHECK_REFUSED("No such file", open(R"({"weight_map": {"x": "c"}})"));
}
