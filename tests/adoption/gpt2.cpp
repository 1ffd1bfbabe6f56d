// A GPT-2 as a user writes it from the manual, with checkpoints and an activation of its own.
// The manual's build times are this file's. `gpt2 FILE` trains, saves to FILE and resumes from it.
#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstdio>
#include <lowprec/checkpoint.hpp>
#include <lowprec/lowprec.hpp>
#include <numeric>
#include <string>
#include <string_view>
#include <tuple>
#include <vector>

namespace lp = lowprec;
namespace nn = lp::nn;

#if !defined(PRECISION)
#define PRECISION mixed_bf16
#endif

using P = lp::PRECISION;
using T = P::activation;
using activations = lp::array_view<const T, 2>;
using indices = lp::array_view<const std::int32_t, 1>;

constexpr int vocabulary = 128;
constexpr int context = 32;
constexpr int n_embd = 64;
constexpr int n_head = 4;
constexpr int n_layer = 2;
constexpr int batch_size = 8;
constexpr float dropout_rate = 0.05F;
constexpr float deviation = 0.02F;

struct squared_relu_forward {
  const T* x;
  T* y;

  template <class Team>
  LOWPREC_LANEWISE void operator()(const Team& team, lp::index_t begin, lp::index_t end) const {
    using lanes = typename Team::lanes;
    team.each(begin, end, [&](const auto& at) LOWPREC_INLINE {
      const lanes positive = lp::lane::max(at.load(x), lanes(0.0F));
      at.store(y, positive * positive);
    });
  }
};

struct squared_relu_backward {
  const T* x;
  const T* dy;
  nn::gradient_target<T> dx;

  template <class Team>
  LOWPREC_LANEWISE void operator()(const Team& team, lp::index_t begin, lp::index_t end) const {
    using lanes = typename Team::lanes;
    team.each(begin, end, [&](const auto& at) LOWPREC_INLINE {
      dx.put(at, 2.0F * lp::lane::max(at.load(x), lanes(0.0F)) * at.load(dy));
    });
  }
};

// The activation function of Primer (So et al., 2021).
struct squared_relu : nn::layer<squared_relu, P> {
  activations saved;

  explicit squared_relu(const std::string& name) : layer(name, {}) {}

  activations forward(const activations& x) {
    const auto y = begin_forward(x, x.shape());
    saved = save_input(x);
    lp::launch_ranges(executor(), x.size(), squared_relu_forward{x.data(), y.data()});
    return end_forward(y);
  }

  void propagate(const activations& dy, const lp::array_view<T, 2>& dx,
                 const nn::backward_options& options) {
    if (options.input == nn::write::skip) return;
    const auto target = nn::gradient_target<T>::of(dx.data(), options.input);
    lp::launch_ranges(executor(), dy.size(),
                      squared_relu_backward{saved.data(), dy.data(), target});
  }
};

struct block : nn::module<block> {
  nn::layer_norm<P> ln_1;
  nn::linear<P> c_attn;
  nn::causal_attention<P> attention;
  nn::linear<P> attn_proj;
  nn::dropout<P> attn_drop;
  nn::residual<P> attn_sum;

  nn::layer_norm<P> ln_2;
  nn::linear<P> c_fc;
  squared_relu activation;
  nn::linear<P> mlp_proj;
  nn::dropout<P> mlp_drop;
  nn::residual<P> mlp_sum;

  explicit block(const std::string& name)
      : ln_1(name + ".ln_1", n_embd),
        c_attn(name + ".attn.c_attn", n_embd, 3 * n_embd),
        attention(name + ".attn", n_head),
        attn_proj(name + ".attn.c_proj", n_embd, n_embd),
        attn_drop(name + ".attn.dropout", dropout_rate),
        attn_sum(name + ".attn.sum"),
        ln_2(name + ".ln_2", n_embd),
        c_fc(name + ".mlp.c_fc", n_embd, 4 * n_embd),
        activation(name + ".mlp.activation"),
        mlp_proj(name + ".mlp.c_proj", 4 * n_embd, n_embd),
        mlp_drop(name + ".mlp.dropout", dropout_rate),
        mlp_sum(name + ".mlp.sum") {
    for (nn::linear<P>* each : {&c_attn, &attn_proj, &c_fc, &mlp_proj}) {
      each->weight().fill_normal(deviation, 1);
      each->bias().fill(0);
    }
  }

  auto parts() {
    return std::tie(ln_1, c_attn, attention, attn_proj, attn_drop, ln_2, c_fc, mlp_proj, mlp_drop);
  }

  activations forward(activations x, lp::index_t length, nn::phase now) {
    activations h = attention.forward(c_attn.forward(ln_1.forward(x), now), length, now);
    x = attn_sum.forward(x, attn_drop.forward(attn_proj.forward(h, now), now));

    h = activation.forward(c_fc.forward(ln_2.forward(x), now));
    return mlp_sum.forward(x, mlp_drop.forward(mlp_proj.forward(h, now), now));
  }

  activations backward(activations dy) {
    activations dh = activation.backward(mlp_proj.backward(mlp_drop.backward(dy)));
    dy = mlp_sum.backward(dy, ln_2.backward(c_fc.backward(dh)));

    dh = attention.backward(attn_proj.backward(attn_drop.backward(dy)));
    return attn_sum.backward(dy, ln_1.backward(c_attn.backward(dh)));
  }
};

struct gpt2 : nn::module<gpt2> {
  nn::embedding<P> wte{"wte", vocabulary, n_embd, {.deviation = deviation}};
  nn::embedding<P> wpe{"wpe", context, n_embd, {.deviation = deviation}};
  nn::residual<P> sum{"sum"};
  nn::stack<block, P> h;
  nn::layer_norm<P> ln_f{"ln_f", n_embd};
  nn::linear_cross_entropy<P> lm_head{"lm_head", wte.weight()};

  gpt2() {
    for (int i = 0; i < n_layer; ++i) h.emplace_back("h." + std::to_string(i));
  }

  auto parts() { return std::tie(wte, wpe, h, ln_f, lm_head); }

  // Up to the head's input, for sequences of `length` tokens.
  activations forward(const indices& tokens, int length, nn::phase now) {
    positions_.resize(static_cast<std::size_t>(tokens.size()));
    for (auto first = positions_.begin(); first != positions_.end(); first += length)
      std::iota(first, first + length, 0);
    const activations x = sum.forward(wte.forward(tokens), wpe.forward(lp::view(positions_)));
    return ln_f.forward(h.forward(x, length, now));
  }

  void backward(const float* loss_scale) {
    const activations dx = h.backward(ln_f.backward(lm_head.backward(loss_scale)));
    wte.backward(dx);
    wpe.backward(dx);
  }

 private:
  std::vector<std::int32_t> positions_;
};

constexpr std::string_view text =
    "The quick brown fox jumps over the lazy dog. Pack my box with five dozen liquor jugs. ";

struct trainer {
  gpt2 model;
  lp::optimizer<P, lp::adamw> optimizer{{.beta2 = 0.95F, .weight_decay = 0.1F}};
  int steps = 0;

  trainer() { model.add_to(optimizer); }

  // Returns the batch's loss.
  float step() {
    std::vector<std::int32_t> tokens;
    std::vector<std::int32_t> labels;
    for (int sequence = 0; sequence < batch_size; ++sequence) {
      const auto first = static_cast<std::size_t>(steps * batch_size + sequence) * 7;
      for (std::size_t i = first; i < first + context; ++i) {
        tokens.push_back(text[i % text.size()]);
        labels.push_back(text[(i + 1) % text.size()]);
      }
    }
    const activations x = model.forward(lp::view(tokens), context, nn::phase::training);
    model.lm_head.forward(x, lp::view(labels));
    model.backward(optimizer.loss_scale_ptr());

    optimizer.rule().lr = 3e-3F * std::min(1.0F, static_cast<float>(++steps) / 10);
    optimizer.step({.clip_norm = 1});
    return model.lm_head.value();
  }

  // Continues the prompt with the likeliest characters, until the context is full.
  std::string complete(std::string_view prompt) {
    std::vector<std::int32_t> tokens(prompt.begin(), prompt.end());
    while (tokens.size() < context) {
      const int length = static_cast<int>(tokens.size());
      const activations x = model.forward(lp::view(tokens), length, nn::phase::evaluation);
      const float* logits = model.lm_head.logits(lp::view(&x(length - 1, 0), 1, n_embd)).data();
      tokens.push_back(
          static_cast<std::int32_t>(std::max_element(logits, logits + vocabulary) - logits));
    }
    return {tokens.begin(), tokens.end()};
  }

  void list_state(lp::state_list& state) { state.add(model, optimizer, lp::named("steps", steps)); }
};

int main(int argc, char** argv) {
  if (argc != 2) return std::puts("usage: gpt2 CHECKPOINT"), 2;

  trainer first;
  for (int step = 0; step < 150; ++step) {
    const float loss = first.step();
    if (step % 50 == 0) std::printf("step %d: loss %.9g\n", step, double{loss});
  }
  lp::save(argv[1], first);

  trainer resumed;
  const bool is_exact = lp::load(argv[1], resumed).is_exact();
  resumed.step();
  first.step();
  const float loss = resumed.step();
  const bool agrees = is_exact && loss == first.step();
  const std::string written = resumed.complete("The quick");
  std::printf("resumed: loss %.9g\n%s\n", double{loss}, written.c_str());
  return agrees && text.starts_with(written) ? 0 : 1;
}
