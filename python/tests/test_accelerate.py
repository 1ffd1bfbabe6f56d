"""An accelerated model is still the user's model."""

import copy
import gc
import io
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch_support import (
    BF16,
    Call,
    accelerated,
    distance,
    flat,
    gradient_distance,
    gradients,
    language_loss,
    llama,
    ran,
    reasons,
    tokens,
)

import lowprec.torch
from lowprec.torch import accelerate, report, restore

pytestmark = pytest.mark.usefixtures("any_size")
X = torch.randn(256, 256, generator=torch.Generator().manual_seed(0))


def perceptron(dropout=0.0):
    torch.manual_seed(0)
    hidden = nn.Linear(256, 256), nn.LayerNorm(256), nn.GELU(), nn.Dropout(dropout)
    return nn.Sequential(*hidden, nn.Linear(256, 256))


def square_loss(model):
    return model(X).square().mean()


def is_accelerated(model):
    return "LinearBackward" in model(X).grad_fn.name()


def test_it_keeps_its_class_names_and_tied_weights(tmp_path):
    model, plain = llama(), llama()
    assert accelerate(model) is model and type(model) is type(plain) and repr(model) == repr(plain)
    language_loss(model).backward()
    assert list(model.state_dict()) == list(plain.state_dict())
    assert model.lm_head.weight is model.model.embed_tokens.weight
    model.save_pretrained(tmp_path)
    loaded = type(plain).from_pretrained(tmp_path)
    assert torch.equal(flat(loaded.parameters()), flat(plain.parameters()))


def test_it_generates_the_same_tokens():
    plain, prompt = llama(use_cache=True).eval(), tokens(shape=(2, 20))
    fast, mask = (
        accelerated(plain, matmul="as_stored"),
        torch.arange(20) >= torch.tensor([[0], [5]]),
    )
    found, expected = (
        each.generate(prompt, attention_mask=mask.long(), max_new_tokens=8, pad_token_id=0)
        for each in (fast, plain)
    )
    assert torch.equal(found, expected) and "attention" in ran(fast)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_it_evaluates(mode):
    plain = llama().eval()
    fast = accelerated(plain)
    with mode():
        found, expected = (each(tokens(), labels=tokens()) for each in (fast, plain))
    assert type(found.logits) is torch.Tensor and not found.logits.requires_grad
    assert distance(found.logits, expected.logits) < 0.05 and "linear" in ran(fast)
    assert distance(found.loss, expected.loss) < 1e-3


def test_hooks_run_and_may_change_what_passes():
    def hooked(model):
        model.model.norm.register_forward_hook(lambda module, x, y: y * 2)
        layer = model.model.layers[0].mlp.up_proj
        layer.register_forward_pre_hook(lambda module, x: x[0] + 1)
        layer.register_full_backward_hook(lambda module, dx, dy: (dx[0] * 3,))
        layer.weight.register_hook(torch.neg)
        model.lm_head.register_forward_hook(lambda module, x, y: y.flip(0))
        return model

    fast = hooked(accelerate(llama(), matmul="as_stored"))
    assert gradient_distance(fast, hooked(llama()), language_loss) < 1e-4


def through_torch_save(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda each: pickle.loads(pickle.dumps(each)), through_torch_save]
)
def test_a_copy_is_accelerated_and_has_its_own_weights(duplicate):
    model = accelerate(perceptron())
    before = model(X)
    twin = duplicate(model)
    assert torch.equal(twin(X), before) and is_accelerated(twin)
    nn.init.zeros_(twin[0].weight)
    assert torch.equal(model(X), before) and not torch.equal(twin(X), before)


def test_its_parameters_can_be_saved_and_swapped():
    model = accelerate(perceptron())
    square_loss(model).backward()
    torch.save(list(model.parameters()), file := io.BytesIO())
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    before = model(X).detach()
    torch.utils.swap_tensors(model[0].weight, loaded[0])
    assert torch.equal(model(X), before)


def test_a_shallow_copy_calls_itself():
    model = accelerate(nn.Dropout(0.5))
    assert copy.copy(model).eval()(X) is X and model(X) is not X


def test_a_module_that_takes_over_the_attributes_of_another_calls_itself():
    new = nn.Tanh()
    vars(new).update(vars(accelerate(nn.ReLU())))
    assert torch.equal(new(X), X.tanh())


def test_a_model_is_freed_without_the_cycle_collector():
    gc.disable()
    try:
        model = accelerate(perceptron())
        square_loss(model).backward()
        weight = weakref.ref(model[0].weight)
        del model
        assert weight() is None
    finally:
        gc.enable()


def test_other_models_and_threads_are_untouched():
    other = perceptron()

    def in_another_thread():
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(is_accelerated, other).result()

    assert not accelerate(Call(in_another_thread))()
    with pytest.raises(ZeroDivisionError):
        accelerate(Call(lambda: 1 / 0))()
    assert not is_accelerated(other) and torch._C._len_torch_function_stack() == 0


def test_another_model_that_it_calls_is_untouched():
    teacher = perceptron()
    assert torch.equal(accelerate(Call(lambda x: teacher(x)))(X), teacher(X))


def test_threads_may_share_a_model():
    model = accelerate(perceptron()).eval()
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(torch.no_grad()(model), [X] * 16))
    assert all(torch.equal(each, results[0]) for each in results)


def test_restoring_undoes_everything():
    model, plain = accelerate(perceptron()), perceptron()
    assert is_accelerated(model) and restore(model) is model
    assert torch.equal(model(X), plain(X))
    assert pickle.dumps(model).count(b"lowprec") == 0
    with pytest.raises(ValueError, match="not accelerated"):
        report(model)


def test_a_part_can_be_restored_or_take_another_arithmetic():
    model = accelerate(perceptron())
    restore(model[0]), accelerate(model[4], matmul="block_int16")
    model(X)
    entries = {each.module: each for each in report(model)}
    assert entries["0"].reason == "this module was restored"
    assert entries["4"].matmul == "block_int16" and entries["2"].is_accelerated


def test_wrong_arguments_are_named():
    with pytest.raises(TypeError, match="Module, not a Tensor"):
        accelerate(X)
    with pytest.raises(ValueError, match="block_int8, not 'int8'"):
        accelerate(perceptron(), matmul="int8")


def test_the_report_has_one_row_for_like_modules():
    model = accelerate(llama())
    assert "No operation" in repr(report(model))
    language_loss(model)
    rows = [each.split() for each in repr(report(model)).splitlines()]
    assert ["model.layers.*.mlp.up_proj", "(2)", "linear", "lowprec,", "block_int8"] in rows


def test_a_small_model_is_left_alone_until_its_input_grows(monkeypatch):
    monkeypatch.undo()
    model, plain = accelerate(perceptron()), perceptron()
    for _ in range(2):
        assert torch.equal(model(X[:2]), plain(X[:2])) and "too small" in reasons(model)
    model(X.repeat(16, 1))
    assert "gelu" in ran(model)


@pytest.mark.parametrize(
    "change",
    [
        lambda weight: weight.detach().neg_(),
        lambda weight: weight.data.neg_(),
        lambda weight: weight.detach().numpy().__imul__(-1),
        lambda weight: setattr(weight, "data", -weight.data),
    ],
)
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad])
def test_a_changed_weight_is_never_stale(change, mode):
    layer = accelerate(nn.Linear(256, 256, bias=False))
    with mode():
        before = layer(X)
        change(layer.weight)
        assert distance(layer(X), -before) < 1e-3


def test_a_weight_that_changes_before_the_backward_raises():
    model = accelerate(perceptron())
    loss = square_loss(model)
    nn.init.zeros_(model[4].weight)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_the_seed_decides_a_run():
    def run(seed):
        model = accelerate(llama(attention_dropout=0.1))
        torch.manual_seed(seed)
        return flat(gradients(model, language_loss).values())

    assert torch.equal(run(1), run(1)) and not torch.equal(run(1), run(2))


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_checkpointing_changes_no_gradient(is_reentrant):
    def run(checkpoints):
        model = accelerate(llama(attention_dropout=0.1))
        if checkpoints:
            model.gradient_checkpointing_enable({"use_reentrant": is_reentrant})
        return flat(each for _ in range(3) for each in gradients(model, language_loss).values())

    assert distance(run(True), run(False)) < 1e-6


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_a_checkpointed_function_drops_the_same_elements_twice(is_reentrant):
    def function(x):
        return checkpoint(lambda x: F.dropout(x) * x, x, use_reentrant=is_reentrant)

    x = torch.ones(256, 256, requires_grad=True)
    y = accelerate(Call(function))(x)
    y.sum().backward()
    assert torch.equal(x.grad, 2 * y)


def test_a_second_derivative():
    def penalty(model):
        with torch.nn.attention.sdpa_kernel(backends):
            loss = language_loss(model)
        first = torch.autograd.grad(loss, list(model.parameters()), create_graph=True)
        return sum(each.square().sum() for each in first)

    # PyTorch's own fast attention has no second derivative.
    backends = [torch.nn.attention.SDPBackend.MATH]
    expected = gradients(llama(), penalty)
    backends.append(torch.nn.attention.SDPBackend.FLASH_ATTENTION)
    fast = accelerate(llama(), matmul="as_stored")
    assert distance(gradients(fast, penalty).values(), expected.values()) < 1e-4
    assert ran(fast) >= {"attention", "linear", "linear_cross_entropy", "rms_norm", "silu"}


def test_a_gradient_penalty_through_a_convolution_and_dropout():
    torch.manual_seed(0)
    critic = nn.Sequential(nn.Conv2d(32, 32, 3), nn.GELU(), nn.LayerNorm(14), nn.Dropout(1e-9))
    images = torch.randn(4, 32, 16, 16, requires_grad=True)

    def penalty(model):
        (slope,) = torch.autograd.grad(model(images).sin().sum(), images, create_graph=True)
        return slope.square().mean()

    fast = accelerated(critic, matmul="block_int16")
    assert gradient_distance(fast, critic, penalty) < 0.01
    assert ran(fast) == {"conv2d", "gelu", "layer_norm", "dropout"}


@pytest.mark.parametrize(
    "transform",
    [
        lambda model: torch.func.vmap(model)(X),
        lambda model: torch.func.jvp(model, (X,), (X,))[1],
        lambda model: torch.func.grad(lambda x: model(x).sum())(X),
        lambda model: torch.autograd.functional.jacobian(model, X[0], vectorize=True),
        lambda model: torch.fx.symbolic_trace(model)(X),
        lambda model: torch.export.export(model, (X,)).module()(X + 1),
    ],
)
def test_transforms_and_traces(transform):
    fast = accelerate(perceptron(), matmul="as_stored")
    assert distance(transform(fast), transform(perceptron())) < 1e-5


@pytest.mark.parametrize("compiles_first", [False, True])
def test_torch_compile(compiles_first):
    torch.compiler.reset()
    steps = [accelerate, lambda model: torch.compile(model, backend="aot_eager", fullgraph=True)]
    model = perceptron()
    for step in reversed(steps) if compiles_first else steps:
        model = step(model)
    found, expected = gradients(model, square_loss), gradients(perceptron(), square_loss)
    assert distance(found.values(), expected.values()) < 0.05


@pytest.mark.parametrize("dtype", [torch.float32, BF16])
def test_a_run_resumes_bit_for_bit(dtype):
    def start():
        model = accelerate(llama(attention_dropout=0.1).to(dtype))
        return model, lowprec.torch.AdamW(model.parameters(), lr=1e-3)

    def train(model, optimizer, steps):
        for step in steps:
            torch.manual_seed(step)
            language_loss(model, step).backward()
            optimizer.step()
            optimizer.zero_grad()
        return flat(model.parameters())

    first, second = start(), start()
    train(*first, range(3))
    torch.save([each.state_dict() for each in first], file := io.BytesIO())
    saved = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    for each, state in zip(second, saved, strict=True):
        each.load_state_dict(state)
    assert torch.equal(train(*first, range(3, 6)), train(*second, range(3, 6)))
