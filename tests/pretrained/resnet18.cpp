// resnet18 MODEL IMAGES OUT: loads timm's ResNet-18 as it is, and writes its logits and an export
// of it to the folder OUT.
#include <deque>
#include <filesystem>
#include <iostream>
#include <optional>
#include <string>
#include <vector>

#include "lowprec/checkpoint.hpp"
#include "lowprec/lowprec.hpp"

namespace timm {

namespace lp = lowprec;
namespace nn = lowprec::nn;
using P = lp::fp32;
using images = lp::array_view<const float, 4>;

struct conv_norm : nn::module<conv_norm> {
  nn::conv2d<P> conv;
  nn::batch_norm<P> norm;

  conv_norm(const std::string& of_conv, const std::string& of_norm, int inputs, int outputs,
            int side, int stride)
      : conv(of_conv, inputs, outputs, {side, side},
             {.stride = {stride, stride}, .padding = {side / 2, side / 2}, .bias = false}),
        norm(of_norm, outputs) {}

  auto parts() { return std::tie(conv, norm); }
  images forward(const images& x) { return norm.forward(conv.forward(x), nn::phase::evaluation); }
};

struct basic_block : nn::module<basic_block> {
  conv_norm first, second;
  std::optional<conv_norm> downsample;
  nn::relu<P> inner, outer;
  nn::residual<P> sum;

  basic_block(const std::string& name, int inputs, int outputs)
      : first(name + ".conv1", name + ".bn1", inputs, outputs, 3, outputs / inputs),
        second(name + ".conv2", name + ".bn2", outputs, outputs, 3, 1) {
    if (inputs != outputs)
      downsample.emplace(name + ".downsample.0", name + ".downsample.1", inputs, outputs, 1, 2);
  }

  auto parts() { return std::tie(first, second, downsample); }
  images forward(const images& x) {
    return outer.forward(sum.forward(downsample ? downsample->forward(x) : x,
                                     second.forward(inner.forward(first.forward(x)))));
  }
};

struct resnet18 : nn::module<resnet18> {
  conv_norm stem{"conv1", "bn1", 3, 64, 7, 2};
  nn::relu<P> relu;
  nn::max_pool2d<P> pool{"maxpool", {3, 3}, {.stride = {2, 2}, .padding = {1, 1}}};
  std::deque<basic_block> blocks;
  nn::avg_pool2d<P> mean{"global_pool", {7, 7}};
  nn::linear<P> fc{"fc", 512, 1000};

  resnet18() {
    for (int i = 0; i < 8; ++i)
      blocks.emplace_back("layer" + std::to_string(i / 2 + 1) + "." + std::to_string(i % 2),
                          64 << std::max(i - 1, 0) / 2, 64 << i / 2);
  }

  auto parts() { return std::tie(stem, blocks, fc); }
  lp::array_view<const float, 2> forward(images x) {
    x = pool.forward(relu.forward(stem.forward(x)));
    for (basic_block& block : blocks) x = block.forward(x);
    return fc.forward(lp::reshaped(mean.forward(x), x.extent(0), 512));
  }
};

void run(const std::filesystem::path& model, const std::filesystem::path& input,
         const std::filesystem::path& out) {
  resnet18 net;
  lp::load(model, net);
  std::vector<float> pixels(std::size_t{2} * 224 * 224 * 3);
  const auto x = lp::view(pixels, 2, 224, 224, 3);
  lp::load(input, lp::named("images", x));
  lp::export_weights(out, net);
  lp::save(out / "logits.safetensors", lp::named("logits", net.forward(x)));
}

}  // namespace timm

int main(int argc, char** argv) try {
  if (argc == 4) timm::run(argv[1], argv[2], argv[3]);
  return argc == 4 ? 0 : 2;
} catch (const std::exception& failure) {
  std::cerr << failure.what() << '\n';
  return 1;
}
