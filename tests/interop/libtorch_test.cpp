// Beside libtorch's own optimizers, autograd and DLPack.
#include <ATen/DLConvertor.h>
#include <ATen/autocast_mode.h>
#include <torch/torch.h>

#include <sstream>

#include "lowprec/checkpoint.hpp"
#include "lowprec/dlpack.hpp"
#include "lowprec/libtorch.hpp"

#undef CHECK  // libtorch has one too
#include "support/checks.hpp"
#include "support/files.hpp"

namespace {

// Its output layer is tied to the embedding, and `extra` is used only when asked for.
struct tied_net : torch::nn::Module {
  torch::nn::Embedding words = register_module("words", torch::nn::Embedding(11, 8));
  torch::nn::Linear hidden = register_module("hidden", torch::nn::Linear(8, 8));
  torch::Tensor output = register_parameter("output", words->weight);
  torch::Tensor extra = register_parameter("extra", torch::ones({}));

  static std::shared_ptr<tied_net> of(torch::ScalarType type) {
    torch::manual_seed(1);
    auto net = std::make_shared<tied_net>();
    net->to(type);
    return net;
  }

  torch::Tensor loss(int step) {
    const torch::Tensor ids = (torch::arange(6) * (step + 1)) % 11;
    torch::Tensor x = torch::tanh(hidden(words(ids)));
    if (step % 3 == 1) x = x * extra;
    return torch::cross_entropy_loss(torch::linear(x, output).to(torch::kFloat), (ids + 1) % 11);
  }

  torch::Tensor weights() const {
    return torch::nn::utils::parameters_to_vector(parameters()).detach().to(torch::kFloat);
  }
};

void take_steps(tied_net& net, auto& opt, int first, int end) {
  std::vector<torch::Tensor> old_places;  // so that no gradient gets its address back
  for (int step = first; step < end; ++step) {
    old_places.push_back(net.hidden->weight.grad());
    opt.zero_grad();
    (net.loss(step) * opt.loss_scale()).backward();
    opt.step({.clip_norm = 1});
  }
}

double distance(const torch::Tensor& ours, const torch::Tensor& exact) {
  return ((ours.to(torch::kDouble) - exact).norm() / exact.norm()).item<double>();
}

struct lean : lp::pure_bf16 {
  using state = lp::block8;
};

}  // namespace

TEST_CASE_TEMPLATE("each code of a tensor means the same to us, also through DLPack", T, lp::half,
                   lp::bfloat16, lp::float8_e4m3fn, lp::float8_e5m2, lp::float8_e4m3fnuz,
                   lp::float8_e5m2fnuz, lp::float8_e8m0fnu) {
  const torch::Tensor codes =
      torch::arange(1 << (8 * sizeof(T))).to(sizeof(T) == 1 ? torch::kByte : torch::kShort);
  const torch::Tensor tensor = codes.view(lp::libtorch::dtype<T>).view({8, -1}).t();
  const torch::Tensor wide = torch::empty(tensor.sizes());
  const auto ours = lp::libtorch::view<T, 2>(tensor);
  lp::convert(lp::libtorch::threads{}, ours, lp::libtorch::view<float, 2>(wide));
  CHECK(torch::allclose(wide, tensor.to(torch::kFloat), 0, 0, true));

  DLManagedTensorVersioned* const theirs = at::toDLPackVersioned(tensor);
  CHECK(&lp::from_dlpack<T, 2>(*theirs)(3, 5) == &ours(3, 5));
  theirs->deleter(theirs);
  for (const torch::Tensor& back :
       {at::fromDLPack(lp::to_dlpack(ours)),
        at::fromDLPackVersioned(lp::to_dlpack<DLManagedTensorVersioned>(ours))}) {
    CHECK((back.data_ptr() == tensor.data_ptr() && back.dtype() == tensor.dtype()));
    CHECK((back.sizes() == tensor.sizes() && back.strides() == tensor.strides()));
  }
}

TEST_CASE("a mask passes through DLPack as bool") {
  const torch::Tensor mask = torch::arange(3) == 1;
  DLManagedTensorVersioned* const theirs = at::toDLPackVersioned(mask);
  const torch::Tensor back = at::fromDLPack(lp::to_dlpack(lp::from_dlpack<bool, 1>(*theirs)));
  theirs->deleter(theirs);
  CHECK((back.scalar_type() == torch::kBool && torch::equal(back, mask)));
}

TEST_CASE("autograd notices a view that can write") {
  const torch::Tensor w = torch::ones({2}).requires_grad_();
  const torch::Tensor x = torch::ones({2});
  const torch::Tensor y = w * x;
  lp::libtorch::view<const float, 1>(x), lp::libtorch::view<const float, 1>(y);
  y.sum().backward({}, true);
  CHECK_REFUSED("autograd would miss a write", lp::libtorch::view<float, 1>(y));
  lp::libtorch::view<float, 1>(x)(0) = 2;
  CHECK_THROWS_WITH(y.sum().backward(), doctest::Contains("modified by an inplace operation"));
}

TEST_CASE("a read-only DLPack tensor gives only a view of const") {
  const float values[2] = {1, 2};
  auto* const tensor = lp::to_dlpack<DLManagedTensorVersioned>(lp::view(values, 2));
  CHECK((tensor->flags == DLPACK_FLAG_BITMASK_READ_ONLY &&
         lp::from_dlpack<const float, 1>(*tensor)(1) == 2));
  CHECK_REFUSED("read-only", lp::from_dlpack<float, 1>(*tensor));
  tensor->deleter(tensor);
}

TEST_CASE("a view checks the tensor") {
  const torch::Tensor tensor = torch::ones({2, 3}, torch::kBFloat16);
  auto a = lp::libtorch::view<lp::bfloat16, 2>(tensor);
  CHECK(lp::view(tensor.data_ptr<c10::BFloat16>(), 6).data() == a.data());
  CHECK(lp::bfloat16(c10::BFloat16(1.5F)) == 1.5F);
  CHECK_REFUSED("has type BFloat16, not Half", lp::libtorch::view<lp::half, 2>(tensor));
  CHECK_REFUSED("has shape [2, 3], but the view has rank 1",
                lp::libtorch::view<lp::bfloat16, 1>(tensor));
  CHECK_REFUSED("not a dense tensor", lp::libtorch::view<lp::bfloat16, 2>(tensor.to_sparse()));
  CHECK_REFUSED("not a dense tensor",
                lp::libtorch::view<lp::bfloat16, 2>(torch::_neg_view(tensor)));
  CHECK_REFUSED("is on meta", lp::libtorch::view<lp::bfloat16, 2>(tensor.to(torch::kMeta)));
  CHECK_REFUSED("is undefined", lp::libtorch::view<float, 1>(torch::Tensor()));
}

TEST_CASE("the optimizer follows libtorch's AdamW, with gradients that move, lack or are tied") {
  const auto ours = tied_net::of(torch::kFloat);
  lp::libtorch::optimizer<lp::fp32, lp::adamw> opt(ours->named_parameters(), {.lr = 0.01F});
  CHECK(opt.parameters() == 88 + 72 + 1);
  take_steps(*ours, opt, 0, 20);

  const auto theirs = tied_net::of(torch::kFloat);
  const std::vector once{theirs->output, theirs->extra, theirs->hidden->weight,
                         theirs->hidden->bias};
  torch::optim::AdamW peer(once, 0.01);
  for (int step = 0; step < 20; ++step) {
    peer.zero_grad();
    theirs->loss(step).backward();
    torch::nn::utils::clip_grad_norm_(once, 1);
    peer.step();
  }
  CHECK(distance(ours->weights(), theirs->weights()) < 1e-5);
}

#define OPTIMIZERS                                            \
  lp::libtorch::optimizer<lp::mixed_fp16, lp::adamw>,         \
      lp::libtorch::optimizer<lp::mixed_bf16, lp::adafactor>, \
      lp::libtorch::optimizer<lp::pure_bf16, lp::sgd>, lp::libtorch::optimizer<lean, lp::adam>

TEST_CASE_TEMPLATE("a run learns, and resumes bit for bit", Optimizer, OPTIMIZERS) {
  const auto type = []<class P, class Rule>(lp::libtorch::optimizer<P, Rule>*) {
    return lp::libtorch::dtype<typename P::weight>;
  }(static_cast<Optimizer*>(nullptr));
  const test::temporary_file file;
  const auto net = tied_net::of(type);
  Optimizer opt(net->named_parameters(), {.lr = 0.05F});
  const auto before = net->loss(0).template item<float>();
  take_steps(*net, opt, 0, 20);
  lp::save(file.path(), opt);
  take_steps(*net, opt, 20, 60);
  CHECK(net->loss(0).template item<float>() < 0.7F * before);

  const auto again = tied_net::of(type);
  Optimizer resumed(again->named_parameters(), {.lr = 0.05F});
  lp::load(file.path(), resumed);
  take_steps(*again, resumed, 20, 60);
  CHECK(torch::equal(again->weights(), net->weights()));
}

TEST_CASE("a joint step with Muon finds the gradients, also of micro-batches") {
  const auto run = [](bool in_halves) {
    const auto net = tied_net::of(torch::kFloat);
    lp::libtorch::optimizer<lp::fp32, lp::muon> matrices({{"hidden", net->hidden->weight}},
                                                         {.lr = 0.02F});
    lp::libtorch::optimizer<lp::fp32, lp::adamw> others(
        {{"words", net->output}, {"extra", net->extra}});
    for (int step = 0; step < 4; ++step) {
      for (int part = 0; part < 2; ++part) {
        net->loss(step + part).backward();
        if (!in_halves) continue;
        matrices.accumulate(), others.accumulate();
        net->zero_grad();
      }
      CHECK(lp::step({}, matrices, others).applied());
      net->zero_grad();
    }
    return net->weights();
  };
  const torch::Tensor whole = run(false);
  CHECK(distance(run(true), whole) < 1e-3);
  CHECK(distance(whole, tied_net::of(torch::kFloat)->weights()) > 5e-3);
}

TEST_CASE("an optimizer that is given a module saves its buffers, and exports its masters") {
  using optimizer = lp::libtorch::optimizer<lp::mixed_bf16, lp::sgd>;
  const auto make = [](float start) {
    auto net = tied_net::of(torch::kBFloat16);
    net->register_module("norm", torch::nn::BatchNorm1d(2));
    net->register_buffer("turned", (torch::arange(6) * start).view({2, 3}).t());
    net->register_buffer("expanded", (torch::arange(3) * start > 1).expand({2, 3}));
    return net;
  };
  const auto agree = [](const auto& a, const auto& b) {
    return std::ranges::equal(a->buffers(), b->buffers(), torch::equal) &&
           torch::equal(a->weights(), b->weights());
  };
  const test::temporary_file file;
  const auto net = make(1);
  optimizer opt(*net, {.lr = 0.01F});
  net->named_children()["norm"]->as<torch::nn::BatchNorm1d>()->forward(torch::rand({4, 2}) + 1);
  take_steps(*net, opt, 0, 2);
  lp::save(file.path(), opt);

  const auto again = make(0);
  optimizer resumed(*again);
  CHECK(lp::load(file.path(), resumed).is_exact());
  CHECK(agree(again, net));
  CHECK(again->named_buffers()["norm.running_mean"].min().item<float>() > 0.1F);

  lp::export_weights(file.path(), opt);
  std::vector<float> tied(88);
  lp::load(file.path(), lp::named("words.weight", lp::view(tied, 11, 8)));
  CHECK(tied == opt.get_weights("output"));
  const auto alone = make(0);
  CHECK(lp::load(file.path(), lp::libtorch::state_dict(*alone)).unused.empty());
  CHECK(agree(alone, net));

  lp::save(file.path(), optimizer(net->named_parameters()));
  CHECK(lp::load(file.path(), resumed).reset.size() == net->buffers().size());
}

TEST_CASE("micro-batches add up in float, with or without accumulate and zero_grad") {
  const torch::Tensor w = torch::zeros({3}, torch::kBFloat16);
  lp::libtorch::optimizer<lp::mixed_bf16, lp::sgd> opt({{"w", w}}, {.lr = 1});
  w.requires_grad_();
  const auto pass = [&](double gradient) { (w.to(torch::kFloat).sum() * gradient).backward(); };
  const auto applied = [&] {
    opt.set_weights("w", {0, 0, 0});
    opt.step();
    return -opt.get_weights("w")[0];
  };
  for (const bool set_to_none : {true, false}) {
    for (int i = 0; i < 512; ++i) pass(0.7 / 512);
    CHECK(applied() == float{lp::bfloat16(0.7F)});
    opt.zero_grad(set_to_none);
  }

  // The sum follows what the user does to the gradient, and has only what libtorch accumulates.
  pass(1), pass(0x1p-9);
  w.grad().data().zero_();
  pass(0.25);
  torch::autograd::grad({w.sum()}, {w});
  pass(0.25);
  CHECK(applied() == 0.5F);
  opt.zero_grad();

  for (int i = 0; i < 4; ++i) pass(0.25), opt.accumulate();
  CHECK(applied() == 1);
  pass(0.25), opt.accumulate(), pass(0.25);
  CHECK_REFUSED("'w' changed after the last accumulate", opt.step());
  opt.accumulate();
  CHECK(applied() == 0.5F);
}

TEST_CASE("weights that libtorch loads are the truth, and a step spoils an open graph") {
  const auto net = tied_net::of(torch::kBFloat16);
  lp::libtorch::optimizer<lp::mixed_bf16, lp::sgd> opt(net->named_parameters(), {.lr = 0.125F});
  std::stringstream file;
  torch::nn::Linear other(8, 8);
  other->to(torch::kBFloat16);
  torch::nn::init::constant_(other->weight, 5);
  torch::save(other, file);
  take_steps(*net, opt, 0, 2);
  torch::load(net->hidden, file);

  opt.zero_grad(false);
  net->hidden->weight.sum().backward();
  const torch::Tensor open = net->loss(0);
  opt.step();
  CHECK(torch::all(net->hidden->weight == 4.875).item<bool>());
  CHECK_THROWS_WITH(open.backward(), doctest::Contains("modified by an inplace operation"));
}

TEST_CASE("a wrong type, device or layout names its parameter, and changes nothing") {
  using optimizer = lp::libtorch::optimizer<lp::mixed_bf16, lp::sgd>;
  const torch::Tensor ones = torch::ones({2, 3}, torch::kBFloat16);
  CHECK_REFUSED("'w' has type Half, not BFloat16", optimizer({{"w", ones.to(torch::kHalf)}}));
  CHECK_REFUSED("'w' is on meta, but the optimizer on cpu",
                optimizer({{"w", ones.to(torch::kMeta)}}));
  CHECK_REFUSED("'w' must be contiguous", optimizer({{"w", ones.t()}}));
  CHECK_REFUSED("'row' overlaps", optimizer({{"w", ones}, {"row", ones[0]}}));
  CHECK_REFUSED("'w' is not a leaf", optimizer({{"w", ones.clone().requires_grad_() * 2}}));

  const auto net = tied_net::of(torch::kBFloat16);
  optimizer opt(net->named_parameters(), {.lr = 1});
  const torch::Tensor before = net->weights();
  net->loss(0).backward();
  torch::Tensor& gradient = net->hidden->weight.mutable_grad();
  gradient = gradient.t();
  CHECK_REFUSED("the gradient of 'hidden.weight' must be contiguous", opt.step());
  gradient = gradient.to_sparse();
  CHECK_REFUSED("the gradient of 'hidden.weight' is not a dense tensor", opt.step());
  opt.zero_grad();
  net->hidden->to(torch::kFloat);
  CHECK_REFUSED("has type Float, not BFloat16", opt.step());
  CHECK(torch::equal(net->weights(), before));
}

TEST_CASE("linear and its gradients agree with libtorch's in doubles") {
  const auto try_with = [](const auto& linear, torch::ScalarType type, double tolerance) {
    torch::manual_seed(2);
    std::vector<torch::Tensor> ours;
    std::vector<torch::Tensor> exact;
    for (const auto& each :
         {torch::randn({3, 70, 320}), torch::randn({320, 260}).t(), torch::randn({260})}) {
      ours.push_back(each.to(type).requires_grad_());
      exact.push_back(ours.back().detach().to(torch::kDouble).requires_grad_());
    }
    const torch::Tensor dy = torch::randn({3, 70, 260}).to(type);
    const torch::Tensor y = linear(ours[0], ours[1], ours[2]);
    const torch::Tensor exact_y = torch::linear(exact[0], exact[1], exact[2]);
    y.backward(dy);
    exact_y.backward(dy.to(torch::kDouble));
    CHECK((y.scalar_type() == type && distance(y, exact_y) < tolerance));
    for (std::size_t i = 0; i < 3; ++i)
      CHECK(distance(ours[i].grad(), exact[i].grad()) < tolerance);
  };
  try_with(lp::libtorch::linear<>, torch::kFloat, 1e-6);
  try_with(lp::libtorch::linear<>, torch::kHalf, 5e-4);
  try_with(lp::libtorch::linear<lp::block_int16>, torch::kBFloat16, 3e-3);
  try_with(lp::libtorch::linear<lp::block_int8>, torch::kBFloat16, 0.015);
}

TEST_CASE("linear keeps a spoilt product out of integers, also after a load") {
  torch::manual_seed(4);
  const auto weights = [] { return torch::randn({256, 256}).to(torch::kBFloat16); };
  torch::Tensor w = weights();
  w.select(1, 5).zero_();
  const torch::Tensor ordinary = weights();
  const torch::Tensor x = ordinary.clone();
  x.select(1, 5).mul_(0x1p24);
  const auto is_exact = [](const torch::Tensor& input, const torch::Tensor& weight) {
    return torch::equal(lp::libtorch::linear<lp::block_int8>(input, weight),
                        lp::libtorch::linear(input, weight));
  };
  using optimizer = lp::libtorch::optimizer<lp::pure_bf16, lp::adamw>;
  optimizer saved({{"w", w.requires_grad_()}});
  CHECK(is_exact(x, w));

  const test::temporary_file file;
  lp::save(file.path(), saved);
  const torch::Tensor other = weights().requires_grad_();
  optimizer loaded({{"w", other}});
  CHECK(lp::load(file.path(), loaded).is_exact());
  CHECK(is_exact(ordinary, other));
}

TEST_CASE("linear has second derivatives, takes frozen and empty tensors, and checks them") {
  torch::manual_seed(3);
  const auto penalty_gradient = [x = torch::randn({5, 7}).requires_grad_(),
                                 w = torch::randn({4, 7}).requires_grad_()](const auto& linear) {
    const torch::Tensor dx =
        torch::autograd::grad({torch::tanh(linear(x, w)).sum()}, {x}, {}, true, true)[0];
    return torch::autograd::grad({dx.square().sum()}, {w})[0];
  };
  CHECK(distance(penalty_gradient([](auto... all) { return lp::libtorch::linear(all...); }),
                 penalty_gradient([](auto... all) { return torch::linear(all...); })) < 1e-5);

  const torch::Tensor x = torch::ones({3}).requires_grad_();
  const torch::Tensor w = torch::ones({2, 3});
  lp::libtorch::linear(x, w).relu_().sum().backward();
  CHECK(torch::equal(x.grad(), 2 * x));
  const torch::Tensor trained = w.clone().requires_grad_();
  lp::libtorch::linear(torch::ones({0, 3}), trained).sum().backward();
  CHECK(torch::equal(trained.grad(), 0 * w));

  CHECK_REFUSED("the input has type Float, not BFloat16",
                lp::libtorch::linear(x, w.to(torch::kBFloat16)));
  CHECK_REFUSED("the weight has type Double", lp::libtorch::linear(x, w.to(torch::kDouble)));
  CHECK_REFUSED("the input has shape [3], but the weight [3, 2]", lp::libtorch::linear(x, w.t()));
  CHECK_REFUSED("the bias has shape [3], not [2]", lp::libtorch::linear(x, w, x));
}

TEST_CASE("under autocast, linear has the types and the values of libtorch's") {
  const auto run = [](const auto& linear) {
    torch::manual_seed(4);
    torch::nn::Linear first(16, 16);
    torch::nn::Linear second(16, 8);
    at::autocast::set_autocast_enabled(at::kCPU, true);
    const torch::Tensor y = linear(first(torch::randn({5, 16})), second->weight, second->bias);
    at::autocast::set_autocast_enabled(at::kCPU, false);
    at::autocast::clear_cache();
    y.square().sum().backward();
    return std::vector{y, first->weight.grad(), second->weight.grad(), second->bias.grad()};
  };
  const auto ours = run(lp::libtorch::linear<>);
  const auto theirs = run([](const auto&... all) { return torch::linear(all...); });
  CHECK((ours[0].scalar_type() == torch::kBFloat16));
  for (std::size_t i = 0; i < ours.size(); ++i)
    CHECK((ours[i].dtype() == theirs[i].dtype() && distance(ours[i], theirs[i]) < 4e-3));
}
