// What a checkpoint remembers beside numbers: the layers' settings, and what is frozen.
#include <string>
#include <vector>

#include "lowprec/checkpoint.hpp"
#include "support/files.hpp"
#include "support/gradients.hpp"
#include "support/training.hpp"

namespace {

using settings_optimizer = test::optimizer<lp::mixed_bf16, lp::sgd>;

template <template <class, class> class Layer>
using bf16_layer = Layer<lp::mixed_bf16, test::executor>;

// Why `load` refuses the first's checkpoint to the second, or else what it reports as changed.
std::string complaint_of(auto&& saved, auto&& loaded) {
  const test::temporary_file file;
  lp::save(file.path(), saved);
  CHECK(lp::load(file.path(), saved).is_exact());
  lp::load_report report;
  const std::string said = test::error_of([&] { report = lp::load(file.path(), loaded); });
  return report.is_exact() ? said : "changed " + report.changed.at(0);
}

#define CHECK_COMPLAINT(words, ...)                             \
  {                                                             \
    const std::string said = complaint_of(__VA_ARGS__);         \
    CHECK_MESSAGE(said.find(words) != std::string::npos, said); \
  }

// Each step takes 1 from every weight that is not frozen.
struct three_weights {
  test::vector<float> w = test::filled<float>(3, 0);
  test::vector<float> g = test::filled<float>(1, 1);
  settings_optimizer opt{{.lr = 1}, {}, test::exec()};
  lp::group_id pair = opt.add_group();

  explicit three_weights(bool has_pair = true) {
    opt.add("a", lp::view(w.data(), 1), lp::view(g));
    opt.add("b", lp::view(w.data() + 1, 1), lp::view(g), has_pair ? pair : lp::group_id{});
    opt.add("c", lp::view(w.data() + 2, 1), lp::view(g), has_pair ? pair : lp::group_id{});
  }

  std::string trained() {
    const auto before = test::values_of(lp::view(w));
    opt.step();
    const auto after = test::values_of(lp::view(w));
    std::string moved;
    for (std::size_t i = 0; i < 3; ++i) moved += after[i] != before[i] ? "abc"[i] : '-';
    return moved;
  }
};

}  // namespace

TEST_CASE("an adapter loads only under its own alpha, from any kind of file") {
  using lora = nn::lora_linear<lp::mixed_bf16, lp::as_stored, test::executor>;
  const test::temporary_file file;
  lora strong("fc", 4, 4, {.alpha = 16}, test::exec());
  lora weak("fc", 4, 4, {.alpha = 8}, test::exec());
  settings_optimizer of_strong({}, {}, test::exec());
  settings_optimizer of_weak({}, {}, test::exec());
  strong.add_to(of_strong), weak.add_to(of_weak);
  const char* const words = "fc.lora_A.weight@scaling is alpha 16 in the file, but alpha 8 here";
  CHECK_COMPLAINT(words, of_strong, of_weak);
  CHECK_COMPLAINT(words, lp::named("net", of_strong), lp::named("net", weak));
  lp::export_weights(file.path(), strong.adapter());
  CHECK_REFUSED(words, lp::load(file.path(), of_weak));
}

TEST_CASE("a checkpoint is refused to a layer that computes something else") {
  const auto conv = [](const nn::conv2d_settings& settings) {
    return bf16_layer<nn::conv2d>("conv", 2, 2, {2, 2}, settings, test::exec());
  };
  CHECK_COMPLAINT("conv.weight@stride is 2 x 1 in the file, but 1 x 1 here",
                  conv({.stride = {2, 1}}), conv({}));
  CHECK_COMPLAINT("@padding", conv({.padding = {1, 1}}), conv({}));
  CHECK_COMPLAINT("@dilation", conv({.dilation = {1, 2}}), conv({}));
  const auto rms = [](bool zero_centered) {
    return bf16_layer<nn::rms_norm>("norm", 4, {.zero_centered = zero_centered}, test::exec());
  };
  CHECK_COMPLAINT("@zero_centered is true in the file, but false here", rms(true), rms(false));
  CHECK_COMPLAINT("@zero_centered is false in the file, but true here", rms(false), rms(true));
  CHECK_COMPLAINT("has 'conv.bias', but its layer", conv({}), conv({.bias = false}));

  const auto norm = [](float eps) {
    return bf16_layer<nn::layer_norm>("norm", 2, {.eps = eps}, test::exec());
  };
  CHECK_COMPLAINT("norm.weight@eps", norm(1e-5F), norm(1e-6F));
  CHECK_COMPLAINT("'norm.bias'", norm(0), bf16_layer<nn::rms_norm>("norm", 2, {0}, test::exec()));

  const auto attention = [](const nn::attention_settings& settings) {
    return bf16_layer<nn::causal_attention>("attention", settings, test::exec());
  };
  CHECK_COMPLAINT("attention@heads", attention({.heads = 2}), attention({.heads = 4}));
  CHECK_COMPLAINT("attention@scale", attention({.scale = 1}), attention({}));
  CHECK_COMPLAINT("attention@window", attention({.window = 8}), attention({}));
  const nn::rotary_table angles(nn::rotary_frequencies(8), test::exec());
  CHECK_COMPLAINT("attention@frequencies", attention({}),
                  bf16_layer<nn::causal_attention>("attention", nn::attention_settings{}, angles));

  const auto rotary = [](float theta) {
    return bf16_layer<nn::rotary_embedding>(
        "rope", 1, nn::rotary_table(nn::rotary_frequencies(8, theta), test::exec()));
  };
  CHECK_COMPLAINT("rope@frequencies", rotary(10'000), rotary(100'000));

  const auto pool = [](lp::index_t stride) {
    return bf16_layer<nn::max_pool2d>("pool", {2, 2}, {.stride = {stride, stride}}, test::exec());
  };
  CHECK_COMPLAINT("pool@window", pool(1), pool(2));
  CHECK_COMPLAINT("nothing was thrown", pool(0), pool(2));
  CHECK_COMPLAINT("f@function", bf16_layer<nn::gelu>("f", test::exec()),
                  bf16_layer<nn::gelu_tanh>("f", test::exec()));

  // Layers that share a name, and an export, bind nobody.
  const test::temporary_file file;
  lp::save(file.path(), pool(2), pool(1));
  CHECK(lp::load(file.path(), pool(2)).is_exact());
  lp::export_weights(file.path(), conv({.stride = {2, 2}}));
  CHECK(lp::load(file.path(), conv({})).changed.empty());
}

TEST_CASE("another setting for training is allowed, and is not exact") {
  const auto dropout = [](float rate) {
    return bf16_layer<nn::dropout>("drop", rate, {}, test::exec());
  };
  CHECK_COMPLAINT("changed drop@dropout", dropout(0.1F), dropout(0.2F));
}

TEST_CASE("a load restores freeze and unfreeze, and leaves a tensor that was never frozen") {
  const test::temporary_file file;
  three_weights saved;
  saved.opt.freeze("a"), saved.opt.freeze("b");
  saved.opt.step();
  saved.opt.unfreeze("b");
  lp::save(file.path(), saved.opt);

  three_weights plain;
  const lp::load_report report = lp::load(file.path(), plain.opt);
  CHECK((report.is_exact() && report.unused.empty()));
  CHECK(plain.trained() == "-bc");

  lp::save(file.path(), plain.opt);
  three_weights frozen_first;
  frozen_first.opt.freeze("b"), frozen_first.opt.freeze("c");
  CHECK(lp::load(file.path(), frozen_first.opt).is_exact());
  CHECK(frozen_first.trained() == "-b-");
}

TEST_CASE("so it does for a frozen group, even if the groups are others") {
  const test::temporary_file file;
  three_weights saved;
  saved.opt.group(saved.pair).frozen = true;
  saved.opt.step();
  lp::save(file.path(), lp::rearranged([](const auto&) { return lp::stored_as{}; }, saved.opt));

  three_weights same;
  lp::load(file.path(), same.opt);
  CHECK(same.trained() == "a--");
  same.opt.group(same.pair).frozen = false;
  CHECK(same.trained() == "abc");
  three_weights ungrouped(false);
  lp::load(file.path(), ungrouped.opt);
  CHECK(ungrouped.trained() == "a--");

  lp::save(file.path(), same.opt);
  lp::load(file.path(), saved.opt);
  CHECK(saved.trained() == "abc");
}

TEST_CASE("a layer that was frozen to fp8 does not load as exact") {
  bf16_layer<nn::linear> fc("fc", 2, 2, {}, test::exec());
  const auto x = test::filled<lp::bfloat16>(2, 1);
  fc.forward(lp::view(x, 1, 2), lp::phase::calibration);
  fc.freeze_to_fp8();
  const test::temporary_file file;
  lp::save(file.path(), fc);
  CHECK(lp::load(file.path(), fc).changed == std::vector<std::string>{"fc@fp8"});
}
