// Attention, and a norm that is written as a user would write it, beside one of lowprec's own.
#include <memory>

#include "common/rms_norm.hpp"
#include "suite.hpp"

namespace bench {
namespace {

template <class Norm>
void enter_norm(const std::string& contender) {
  enter({"layer", "norm 1024x768", contender},
        {"norm of 1024 x 768, forward and backward", contender}, [] {
          constexpr int64_t size = 1024 * 768;
          const auto norm = std::make_shared<Norm>("norm", 768);
          return trial{[norm, values = gaussian<lowprec::bfloat16>(size)] {
                         norm->forward(lowprec::view(values, 1024, 768));
                         norm->backward(lowprec::view(values, 1024, 768));
                       },
                       {.bytes = 5 * size * 2, .elements = size}};  // x and y; then x, dy and dx
        });
}

void enter_attention() {
  enter({"layer", "attention 1x2048x9x64", "bf16"},
        {"attention over 2048, 9 heads of 64, forward and backward", "bf16"}, [] {
          constexpr int64_t length = 2048;
          constexpr int64_t width = 576;
          const auto layer =
              std::make_shared<lowprec::nn::causal_attention<lowprec::mixed_bf16>>("attention", 9);
          return trial{[=, values = gaussian<lowprec::bfloat16>(3 * length * width)] {
                         layer->forward(lowprec::view(values, length, 3 * width), length);
                         layer->backward(lowprec::view(values.data(), length, width));
                       },
                       {.bytes = 12 * length * width * 2,
                        .elements = length * width}};  // 4 arrays, and then 8
        });
}

const entries layer_entries([] {
  enter_attention();
  enter_norm<lowprec::nn::layer_norm<lowprec::mixed_bf16>>("layer_norm");
  enter_norm<examples::rms_norm<lowprec::mixed_bf16>>("rms_norm");
});

}  // namespace
}  // namespace bench
