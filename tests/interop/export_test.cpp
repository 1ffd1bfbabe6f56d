// What an export holds, and which files it may replace.
#include <algorithm>
#include <bit>
#include <cmath>
#include <filesystem>
#include <fstream>
#include <limits>
#include <map>
#include <sstream>
#include <vector>

#include "lowprec/checkpoint.hpp"
#include "support/files.hpp"
#include "support/gradients.hpp"
#include "support/training.hpp"

namespace {

std::vector<float> exported(const std::filesystem::path& path, const std::string& name,
                            lp::index_t rows, lp::index_t columns) {
  std::vector<float> values(static_cast<std::size_t>(rows * columns));
  lp::load(path, lp::named(name, lp::view(values, rows, columns)));
  return values;
}

std::map<std::string, std::string> files_in(const std::filesystem::path& folder) {
  std::map<std::string, std::string> files;
  for (const auto& each : std::filesystem::directory_iterator(folder)) {
    std::ostringstream bytes;
    bytes << std::ifstream(each.path(), std::ios::binary).rdbuf();
    files[each.path().filename().string()] = bytes.str();
  }
  return files;
}

// Three tensors of four bytes each.
void export_three(const std::filesystem::path& path, float value, lp::index_t shard_bytes) {
  const float values[3] = {value, value, value};
  lp::export_weights(path, {.max_shard_bytes = shard_bytes}, lp::named("a", values[0]),
                     lp::named("b", values[1]), lp::named("c", values[2]));
}

std::vector<float> load_three(const std::filesystem::path& path) {
  std::vector<float> values(3);
  lp::load(path, lp::named("a", values[0]), lp::named("b", values[1]), lp::named("c", values[2]));
  return values;
}

}  // namespace

TEST_CASE_TEMPLATE("an export has the masters, unless it is given a type", P, lp::mixed_bf16,
                   test::split_bf16, test::kahan_bf16) {
  const test::temporary_file file;
  test::one_tensor<P, lp::adamw> run(1, 0, {});
  run.opt.set_weights("w", {0.1003F});
  const auto stored = [&] {
    float value = 0;
    lp::load(file.path(), lp::named("w", value));
    return value;
  };
  lp::export_weights(file.path(), lp::named("w", lp::view(run.w), test::exec()), run.opt);
  CHECK(std::abs(stored() - 0.1003F) < 1e-6F);
  CHECK(stored() == run.opt.get_weights("w")[0]);

  lp::export_weights(file.path(), {.dtype = "BF16"}, run.opt, lp::named("count", 300));
  CHECK(stored() == 0.10009765625F);
  CHECK(lp::list_tensors(file.path()).at("w").dtype == "BF16");
  CHECK(lp::list_tensors(file.path()).at("count").dtype == "I32");

  run.opt.set_weights("w", {1e6F});
  CHECK_REFUSED("'w' holds a value that is out of range for F16",
                lp::export_weights(file.path(), {.dtype = "F16"}, run.opt));
  CHECK_REFUSED("F16 or BF16, not 'I8'", lp::export_weights(file.path(), {.dtype = "I8"}, run.opt));
  CHECK(stored() == 0.10009765625F);
}

TEST_CASE("a layer exports the masters of its optimizer, under each name and in any layout") {
  const test::temporary_file file;
  nn::embedding<lp::mixed_bf16, test::executor> table("table", 2, 2, {}, test::exec());
  nn::linear<lp::mixed_bf16, test::executor> head("head", table.weight(), {.bias = false});
  const std::vector<float> masters = {0.1003F, 1.001F, 2.001F, 3.001F};
  {
    test::optimizer<lp::mixed_bf16, lp::adamw> opt({}, {}, test::exec());
    table.add_to(opt);
    opt.set_weights("table.weight", masters);
    lp::export_weights(file.path(), table, head);
    CHECK(exported(file.path(), "table.weight", 2, 2) == masters);
    CHECK(exported(file.path(), "head.weight", 2, 2) == masters);

    const auto layout = [](const std::string& /*name*/) {
      return lp::stored_as{.transposed = true, .parts = {{"q", 1}, {"k", 1}}};
    };
    lp::export_weights(file.path(), lp::rearranged(layout, table, opt));
    CHECK(exported(file.path(), "k", 2, 1) == std::vector{2.001F, 3.001F});

    // Weights that were written since are newer than their masters.
    table.weight().fill(5);
    lp::export_weights(file.path(), table);
    CHECK(exported(file.path(), "table.weight", 2, 2) == std::vector(4, 5.0F));
  }
  lp::export_weights(file.path(), table);
  CHECK(lp::list_tensors(file.path()).at("table.weight").dtype == "BF16");
}

TEST_CASE("a merged adapter keeps a change that is too small for the policy's type") {
  const test::temporary_file file;
  nn::lora_linear<lp::mixed_bf16, lp::as_stored, test::executor> fc(
      "fc", 1, 1, {.r = 1, .alpha = 2}, test::exec());
  const auto one = test::filled<float>(1, 1);
  fc.set_weight(lp::view(one, 1, 1));
  test::optimizer<lp::mixed_bf16, lp::adamw> opt({}, {}, test::exec());
  fc.add_to(opt);
  opt.set_weights("fc.lora_A.weight", {1 + 0x1p-10F});
  opt.set_weights("fc.lora_B.weight", {0x1p-11F});
  lp::export_weights(file.path(), fc);
  CHECK(exported(file.path(), "fc.weight", 1, 1)[0] == 1 + 0x1p-10F + 0x1p-20F);
  lp::export_weights(file.path(), fc.adapter());
  CHECK(exported(file.path(), "fc.lora_A.weight", 1, 1)[0] == 1 + 0x1p-10F);
}

TEST_CASE("an export replaces no weights that it did not write") {
  namespace fs = std::filesystem;
  const std::string theirs =
      test::safetensors(R"({"a":{"dtype":"F32","shape":[],"data_offsets":[0,4]}})", "1234");
  const test::temporary_file file;
  const fs::path folder = file.beside("model");
  const auto is_refused_for = [&](const std::string& name) {
    const auto before = files_in(folder);
    for (const lp::index_t limit : {4, 100}) CHECK_REFUSED(name, export_three(folder, 1, limit));
    CHECK(files_in(folder) == before);
    fs::remove(folder / name);
  };
  fs::create_directory(folder);
  for (const char* name :
       {"model-00001-of-00002.safetensors", "model.safetensors", "model.safetensors.index.json"}) {
    for (const std::string& bytes :
         {theirs, std::string("cut short"), std::string(R"({"weight_map": {"a": "theirs"}})")}) {
      std::ofstream(folder / name, std::ios::binary) << bytes;
      is_refused_for(name);
    }
  }

  lp::save(folder / "model.safetensors", lp::named("steps", 1));
  is_refused_for("model.safetensors");
  export_three(file.path(), 2, 100);
  fs::create_symlink(file.path(), folder / "model.safetensors");
  is_refused_for("model.safetensors");

  file.write(theirs);
  CHECK_REFUSED("another program wrote this file", export_three(file.path(), 1, 100));
  CHECK(file.read() == theirs);
}

TEST_CASE("an export replaces an earlier one whole, or leaves it whole") {
  const test::temporary_file file;
  const std::filesystem::path folder = file.path().parent_path();
  std::ofstream(folder / "config.json") << "{}";
  float value = 0;
  for (const auto& [limit, files] : {std::pair(4, 5), {4, 5}, {8, 4}, {100, 2}, {100, 2}, {4, 5}}) {
    export_three(folder, ++value, limit);
    CHECK(load_three(folder) == std::vector(3, value));
    CHECK(file.files_in_folder() == files);

    // Only its last shard fails.
    const auto before = files_in(folder);
    CHECK_REFUSED(
        "'c' holds a value",
        lp::export_weights(folder, {.max_shard_bytes = 2, .dtype = "F16"}, lp::named("a", 1.0F),
                           lp::named("b", 1.0F), lp::named("c", 1e6F)));
    CHECK(files_in(folder) == before);
  }
}

TEST_CASE("an export rounds floats to BF16 as cast does, and refuses one that would overflow") {
  const test::temporary_file file;
  const auto& path = file.path();
  std::vector<float> values;
  for (std::uint32_t upper = 0; upper < 1U << 16U; ++upper) {
    for (const std::uint32_t lower : {0U, 1U, 0x7fffU, 0x8000U, 0x8001U}) {
      const bool overflows = (upper & 0x7fffU) == 0x7f7fU && lower >= 0x8000U;
      if (!overflows) values.push_back(std::bit_cast<float>(upper << 16U | lower));
    }
  }
  lp::export_weights(path, {.dtype = "BF16"}, lp::named("w", values));
  std::vector<lp::bfloat16> stored(values.size());
  lp::load(path, lp::named("w", stored));
  CHECK(std::ranges::equal(stored, values, [](lp::bfloat16 ours, float given) {
    const float expected = lp::cast<lp::bfloat16>(given);
    return std::isnan(given) ? std::isnan(float{ours})
                             : std::bit_cast<std::uint32_t>(float{ours}) ==
                                   std::bit_cast<std::uint32_t>(expected);
  }));
  values[0] = -std::numeric_limits<float>::max();
  CHECK_REFUSED("out of range for BF16",
                lp::export_weights(path, {.dtype = "BF16"}, lp::named("w", values)));
}
