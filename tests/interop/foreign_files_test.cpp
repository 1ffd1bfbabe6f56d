// Files as other libraries write them.
#include <nlohmann/json.hpp>
#include <numeric>
#include <string>
#include <vector>

#include "lowprec/checkpoint.hpp"
#include "support/files.hpp"
#include "support/gradients.hpp"

namespace {

std::string filters_of_pytorch(const std::vector<float>& values,
                               const std::vector<lp::index_t>& shape) {
  const nlohmann::json header = {
      {"conv.weight",
       {{"dtype", "F32"}, {"shape", shape}, {"data_offsets", {0, values.size() * sizeof(float)}}}}};
  return test::safetensors(header.dump(), std::string(reinterpret_cast<const char*>(values.data()),
                                                      values.size() * sizeof(float)));
}

}  // namespace

TEST_CASE("PyTorch's convolution weights are reordered, whatever their shape, and ours are not") {
  const test::temporary_file file;
  // K, C, R, S. The last two pass a piece, with many filters and with one.
  for (const std::vector<lp::index_t>& shape :
       std::vector<std::vector<lp::index_t>>{{2, 3, 3, 3},
                                             {2, 5, 2, 3},
                                             {3, 1, 3, 3},
                                             {2, 4, 1, 1},
                                             {5000, 3, 3, 3},
                                             {2, 33000, 2, 2}}) {
    const lp::index_t taps = shape[2] * shape[3];
    std::vector<float> theirs(static_cast<std::size_t>(shape[0] * shape[1] * taps));
    std::iota(theirs.begin(), theirs.end(), 0.0F);
    std::vector<float> ours;
    for (lp::index_t k = 0; k < shape[0]; ++k) {
      for (lp::index_t i = 0; i < taps * shape[1]; ++i)
        ours.push_back(theirs.begin()[(k * shape[1] + i % shape[1]) * taps + i / shape[1]]);
    }
    file.write(filters_of_pytorch(theirs, shape));

    nn::conv2d<lp::fp32, test::executor> conv("conv", shape[1], shape[0], {shape[2], shape[3]},
                                              {.bias = false});
    lp::load(file.path(), conv);
    CHECK((test::values_of(conv.weight().values()) == ours));

    // Through an optimizer alone, and into its masters.
    nn::conv2d<lp::mixed_bf16, test::executor> narrow("conv", shape[1], shape[0],
                                                      {shape[2], shape[3]}, {.bias = false});
    test::optimizer<lp::mixed_bf16, lp::sgd> opt;
    narrow.add_to(opt);
    lp::load(file.path(), opt);
    CHECK((opt.get_weights("conv.weight") == ours));

    lp::save(file.path(), conv.weight());
    conv.weight().fill(0);
    CHECK(lp::load(file.path(), conv.weight()).is_exact());
    CHECK((test::values_of(conv.weight().values()) == ours));
  }
}

TEST_CASE("fp8 weights are not widened without their scale") {
  const test::temporary_file file;
  std::vector codes = {lp::float8_e4m3fn(448)};
  nn::linear<lp::fp32, test::executor> fc("fc", 1, 1, {.bias = false});
  for (const std::string name : {"fc.weight_scale", "fc.weight_scale_inv", "fc.scale_weight"}) {
    float scale = 0.02F / 448;
    lp::save(file.path(), lp::named("fc.weight", lp::view(codes, 1, 1)), lp::named(name, scale));
    CHECK_REFUSED("'fc.weight' is F8_E4M3 and needs its scale '" + name, lp::load(file.path(), fc));
    CHECK(
        lp::load(file.path(), lp::named("fc.weight", lp::view(codes, 1, 1)), lp::named(name, scale))
            .is_exact());
  }
  lp::save(file.path(), lp::named("fc.weight", lp::view(codes, 1, 1)),
           lp::named("norm.scale", 2.0F));
  lp::load(file.path(), fc);
  CHECK(test::values_of(fc.weight().values())[0] == 448);
}
