"""Our optimizers against PyTorch's own."""

import copy
import inspect
import io
import pickle

import pytest
import torch
from torch import nn

from lowprec.torch import _guards, optim

pytestmark = pytest.mark.filterwarnings("error")

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
NAMES = ["SGD", "Adam", "AdamW", "Adafactor", "Muon"]
UPDATES = ["master_copy", "split_master", "kahan", "stochastic_update", "direct_update"]
STATES = ["float", "bfloat16", "block8"]
SETTINGS = {"SGD": {"momentum": 0.9}}
SHAPES = [(70, 33), (5,), (), (3, 4, 5, 2), (1, 7)]
MATRICES = [(70, 33), (16, 40)]


def noise(shape, seed, dtype=FP32):
    """Values that every type holds exactly, so that runs in different types are comparable."""
    values = torch.randn(shape, generator=torch.Generator().manual_seed(seed))
    return ((values * 32).round().clamp(-127, 127) / 32 + 1 / 64).to(dtype)


def parameters_for(name, dtype=FP32):
    shapes = MATRICES if name == "Muon" else SHAPES
    return [nn.Parameter(noise(shape, i, dtype)) for i, shape in enumerate(shapes)]


def make(name, parameters, library=optim, **settings):
    return getattr(library, name)(parameters, **{"lr": 0.01} | SETTINGS.get(name, {}) | settings)


def pair(name, dtype=FP32, own=None, **settings):
    """Ours on weights of `dtype`, and PyTorch's on the same in float32."""
    ours = make(name, parameters_for(name, dtype), **settings | (own or {}))
    return ours, make(name, parameters_for(name), torch.optim, **settings)


def weights_of(optimizer):
    return [each for group in optimizer.param_groups for each in group["params"]]


def give_gradients(optimizer, step):
    for i, each in enumerate(weights_of(optimizer)):
        each.grad = noise(each.shape, 100 * (step + 1) + i, each.dtype)


def train(*optimizers, steps=range(5)):
    for step in steps:
        for optimizer in optimizers:
            give_gradients(optimizer, step)
            optimizer.step()


def assert_close(ours, theirs, atol=None):
    # Muon's products are in bfloat16, and round differently.
    atol = atol or (1e-3 if isinstance(ours, torch.optim.Muon) else 2e-6)
    for a, b in zip(weights_of(ours), weights_of(theirs), strict=True):
        exact = ours.state.get(a, {}).get("master", a)
        assert torch.equal(exact.to(a.dtype), a)
        torch.testing.assert_close(exact, b, rtol=1e-6, atol=atol, check_dtype=False)


def assert_same(a, b):
    torch.testing.assert_close(weights_of(a), weights_of(b), rtol=0, atol=0)


def reloaded(state_dict):
    file = io.BytesIO()
    torch.save(state_dict, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


@pytest.fixture
def only_our_kernels(monkeypatch):
    def refuse(*_):
        pytest.fail("PyTorch took the step")

    monkeypatch.setattr(optim.Optimizer, "_step_in_pytorch", refuse)


@pytest.mark.parametrize("name", NAMES)
def test_arguments_are_pytorchs(name):
    def arguments(library):
        found = inspect.signature(getattr(library, name)).parameters.values()
        return [(each.name, each.kind, each.default) for each in found]

    assert arguments(optim)[:-3] == arguments(torch.optim)
    assert issubclass(getattr(optim, name), getattr(torch.optim, name))


@pytest.mark.usefixtures("only_our_kernels")
@pytest.mark.parametrize("dtype", [FP32, BF16, FP16])
@pytest.mark.parametrize(
    ("name", "settings"),
    [(name, {}) for name in NAMES]
    + [(name, {"lr": torch.tensor([0.02])}) for name in NAMES]
    + [(name, {"weight_decay": 0.3, "maximize": True}) for name in NAMES[:4]]
    + [
        ("SGD", {"momentum": 0}),
        ("SGD", {"nesterov": True}),
        ("Adam", {"weight_decay": 0.3, "decoupled_weight_decay": True}),
        ("AdamW", {"betas": (torch.tensor(0.5), torch.tensor(0.75)), "eps": 0.1}),
        ("AdamW", {"fused": True}),
        ("Adafactor", {"beta2_decay": -0.5, "eps": (0.5, 2.0), "d": 1.5}),
        ("Muon", {"nesterov": False, "momentum": 0.5, "ns_steps": 2, "weight_decay": 1}),
        ("Muon", {"adjust_lr_fn": "match_rms_adamw", "ns_coefficients": (1.5, -0.5, 0)}),
        ("Muon", {"adjust_lr_fn": "spectral_unclamped"}),
    ],
)
def test_follows_pytorch_in_float32(name, settings, dtype):
    ours, theirs = pair(name, dtype, **settings)
    train(ours, theirs)
    assert_close(ours, theirs)


@pytest.mark.usefixtures("only_our_kernels")
@pytest.mark.parametrize("dtype", [BF16, FP16])
@pytest.mark.parametrize("update", UPDATES)
@pytest.mark.parametrize("state", STATES)
def test_small_steps_add_up(dtype, update, state):
    weights = nn.Parameter(torch.ones(4096, dtype=dtype))
    weights.grad = torch.ones_like(weights)
    optimizer = optim.Adam([weights], lr=2**-13, update=update, state=state)
    if (dtype, update) == (FP16, "split_master"):
        with pytest.raises(ValueError, match="split_master"):
            optimizer.step()
        return
    for _ in range(128):
        optimizer.step()
    moved = 1 - weights.double().mean().item()
    assert moved == pytest.approx(0 if update == "direct_update" else 2**-6, rel=0.05)


@pytest.mark.parametrize(
    ("update", "state", "size"),
    [("master_copy", "float", 12), ("kahan", "bfloat16", 6), ("stochastic_update", "block8", 2.06)],
)
def test_bytes_of_state_for_a_weight(update, state, size):
    optimizer = make("AdamW", [nn.Parameter(noise(2**16, 0, BF16))], update=update, state=state)
    train(optimizer, steps=[0])
    (kept,) = optimizer.state.values()
    assert sum(each.nbytes for each in kept.values()) / 2**16 == pytest.approx(size, abs=0.01)


@pytest.mark.parametrize("name", ["SGD", "AdamW"])
@pytest.mark.parametrize("state", STATES[1:])
def test_narrow_moments_stay_close(name, state):
    ours, theirs = pair(name, own={"state": state})
    train(ours, theirs)
    start, a, b = (each[0] for each in (parameters_for(name), *map(weights_of, (ours, theirs))))
    assert 0 < (a - b).norm() < (0.06 if state == "block8" else 0.005) * (b - start).norm()


@pytest.mark.parametrize("name", ["SGD", "AdamW", "Muon"])
def test_groups_schedules_and_parameters_that_sit_out(name):
    def run(library):
        first, *rest = parameters_for(name)
        optimizer = make(name, [{"params": rest, "weight_decay": 0.5}], library)
        optimizer.add_param_group({"params": first, "weight_decay": 0})
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, [0.02, 0.005], total_steps=9)
        for step in range(8):
            give_gradients(optimizer, step)
            if step < 2 or step == 5:
                rest[0].grad = None
            optimizer.step()
            schedule.step()
        return optimizer

    assert_close(run(optim), run(torch.optim))


def test_a_group_has_its_own_update():
    a, b = (nn.Parameter(torch.ones(64, dtype=BF16)) for _ in range(2))
    optimizer = optim.SGD([{"params": a}, {"params": b, "update": "direct_update"}], lr=2**-10)
    a.grad = b.grad = torch.ones_like(a)
    for _ in range(16):
        optimizer.step()
    assert a.eq(1 - 2**-6).all() and b.eq(1).all()


@pytest.mark.parametrize("dtype", [FP32, torch.float64])
def test_closure_and_hooks_run_once(dtype):
    make("AdamW", parameters_for("AdamW"), torch.optim)  # which wraps its class's step in hooks
    weights = nn.Parameter(torch.ones(3, dtype=dtype))
    optimizer = optim.AdamW([weights])
    calls = []
    optimizer.register_step_pre_hook(lambda *_: calls.append("before"))
    optimizer.register_step_post_hook(lambda *_: calls.append("after"))

    def closure():
        calls.append("closure")
        weights.sum().backward()
        return 7

    with torch.no_grad():
        assert optimizer.step(closure) == 7
    assert calls == ["before", "closure", "after"] and weights.lt(1).all()


def test_a_step_invalidates_saved_weights():
    optimizer = make("SGD", parameters_for("SGD"))
    loss = weights_of(optimizer)[0].square().sum()
    train(optimizer, steps=[0])
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


LAYOUTS = {
    "transposed": lambda x: x.mT.contiguous().mT if x.ndim > 1 else x,
    "channels_last": lambda x: x.to(memory_format=torch.channels_last) if x.ndim == 4 else x,
    "with_gaps": lambda x: torch.stack([x, x], -1)[..., 1],
}


@pytest.mark.usefixtures("only_our_kernels")
@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_weights_may_move_to_any_layout(name, layout):
    ours, theirs = pair(name, BF16)
    train(ours, theirs, steps=[0])
    for each in weights_of(ours):
        each.data = LAYOUTS[layout](each.data)
    train(ours, theirs, steps=[1, 2])
    assert_close(ours, theirs)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_gradients_may_have_any_layout(layout):
    ours, theirs = pair("SGD")
    give_gradients(ours, 0)
    for each in weights_of(ours):
        each.grad = LAYOUTS[layout](each.grad)
    ours.step()
    train(theirs, steps=[0])
    assert_close(ours, theirs)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_block8_moments_follow_their_weights(layout):
    ours, theirs = pair("SGD", own={"state": "block8"})
    train(ours, theirs, steps=[0])
    for each in weights_of(ours):
        each.data = LAYOUTS[layout](each.data)
    train(ours, theirs, steps=[1])
    assert_close(ours, theirs, atol=0.005)  # where the momentum moves them by up to 0.03


@pytest.mark.usefixtures("only_our_kernels")
def test_float32_gradients_of_narrow_weights_are_not_rounded():
    ours, theirs = pair("SGD", BF16, lr=1)
    for a, b in zip(weights_of(ours), weights_of(theirs), strict=True):
        a.grad_dtype = FP32
        a.grad = b.grad = b.detach() / 3
    ours.step()
    theirs.step()
    assert_close(ours, theirs)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("dtype", [FP32, FP16, torch.float64])
def test_weights_may_change_their_type(name, dtype):
    ours, theirs = pair(name, BF16)
    train(ours, theirs, steps=[0])
    for new in dtype, BF16:
        for a, b in zip(weights_of(ours), weights_of(theirs), strict=True):
            b.data = b.data.neg().to(BF16).float()
            a.data = b.data.to(new, copy=True)
        train(ours, theirs, steps=[1, 2])
        assert_close(ours, theirs)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("update", UPDATES)
def test_a_step_keeps_what_the_user_wrote(name, update):
    optimizer = make(name, parameters_for(name, BF16), update=update)
    train(optimizer)
    written = [noise(each.shape, 9, BF16).relu() for each in weights_of(optimizer)]
    for each, values in zip(weights_of(optimizer), written, strict=True):
        each.data.copy_(values)
    optimizer.param_groups[0]["lr"] = 0
    train(optimizer, steps=[5])
    torch.testing.assert_close(weights_of(optimizer), written, rtol=0, atol=0)


def test_parameters_that_share_memory_step_in_turn():
    memory = torch.zeros(2**17)
    optimizer = optim.SGD([nn.Parameter(memory), nn.Parameter(memory)], lr=1)
    for each in weights_of(optimizer):
        each.grad = torch.ones_like(memory)
    optimizer.step()
    assert memory.eq(-2).all()


@pytest.mark.parametrize(
    ("name", "state"), [(name, "float") for name in NAMES] + [("AdamW", "block8")]
)
def test_empty_parameters(name, state):
    empty = [nn.Parameter(torch.empty(shape, dtype=BF16)) for shape in [(0, 3), (3, 0)]]
    optimizer = make(name, empty, state=state)
    train(optimizer, steps=[0, 1])
    assert [optimizer.state[each]["step"] for each in empty] == [2, 2]


@pytest.mark.parametrize("dtype", [FP32, BF16])
@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("AdamW", {"amsgrad": True}),
        ("SGD", {"dampening": 0.5}),
        ("Muon", {"eps": 0, "ns_steps": 1}),
    ],
)
def test_pytorch_takes_other_settings_and_loses_no_small_step(name, settings, dtype):
    ours, theirs = pair(name, dtype, **settings)
    train(ours, theirs)
    for a, b in zip(weights_of(ours), weights_of(theirs), strict=True):
        a.data.fill_(8)
        b.data.fill_(8)
    train(ours, theirs)
    assert_close(ours, theirs, atol=1e-30)


class Subclass(torch.Tensor):
    pass


@pytest.mark.parametrize(
    "convert", [torch.Tensor.double, torch.Tensor.cfloat, lambda x: x.as_subclass(Subclass)]
)
def test_pytorch_takes_other_tensors(convert):
    ours, theirs = (
        make("AdamW", [convert(noise(9, 0)).requires_grad_(), *parameters_for("AdamW")], library)
        for library in (optim, torch.optim)
    )
    train(ours, theirs)
    assert_close(ours, theirs)
    assert torch.equal(weights_of(ours)[0], weights_of(theirs)[0])


def test_pytorch_takes_other_devices():
    weights = nn.Parameter(torch.empty(4, dtype=BF16, device="meta"))
    weights.grad = torch.empty_like(weights)
    optimizer = optim.AdamW([weights])
    optimizer.step()
    optimizer.step()
    assert optimizer.state[weights]["exp_avg"].is_meta and optimizer.state[weights]["step"] == 2


def test_pytorch_takes_a_negated_view():
    weights = nn.Parameter(torch.zeros(()))
    weights.grad = torch.tensor(1j).conj().imag
    optim.SGD([weights], lr=1).step()
    assert weights == 1


@pytest.mark.parametrize("dtype", [FP32, BF16])
def test_sparse_and_dense_gradients_take_turns(dtype):
    ours, theirs = pair("SGD", dtype)
    for step in range(4):
        give_gradients(ours, step)
        if step % 2 == 0:
            weights_of(ours)[0].grad = weights_of(ours)[0].grad.to_sparse()
        ours.step()
    train(theirs, steps=range(4))
    assert_close(ours, theirs)


def test_a_differentiable_step():
    start = torch.ones(3, requires_grad=True)
    weights = start.clone()
    weights.grad = 2 * start
    optim.SGD([weights], lr=0.25, differentiable=True).step()
    assert torch.autograd.grad(weights.sum(), start)[0].eq(0.5).all()


def test_says_when_pytorch_cannot_keep_the_state():
    ours, theirs = pair("SGD", own={"state": "block8"})
    train(ours, theirs, steps=[0])
    ours.param_groups[0]["dampening"] = theirs.param_groups[0]["dampening"] = 0.5
    with pytest.warns(UserWarning, match="block8"):
        train(ours, theirs, steps=[1])
    assert_close(ours, theirs, atol=0.005)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("value", [torch.nan, -torch.inf])
def test_a_gradient_that_is_not_finite_skips_the_step(name, value):
    named = [(f"w{i}", each) for i, each in enumerate(parameters_for(name, BF16))]
    ours = make(name, [{"params": named[:1]}, {"params": named[1:]}])
    unharmed = make(name, parameters_for(name, BF16))
    train(ours, unharmed, steps=[0])
    named[1][1].grad[3] = value
    with pytest.warns(RuntimeWarning, match="w1 is not finite"):
        ours.step()
    train(ours, unharmed, steps=[1])
    assert_same(ours, unharmed)


@pytest.mark.parametrize("update", UPDATES)
def test_a_weight_that_is_nan_stays_so(update):
    optimizer = make("AdamW", [torch.tensor([torch.nan, 1], dtype=BF16)], update=update)
    train(optimizer)
    assert weights_of(optimizer)[0].isnan().tolist() == [True, False]


@pytest.mark.parametrize(("dtype", "fused"), [(FP32, None), (FP32, True), (FP16, True)])
def test_grad_scaler(dtype, fused):
    ours, theirs = pair("SGD", dtype, own={"fused": fused})
    scaler = torch.amp.GradScaler("cpu", init_scale=256)
    for step in range(3):
        give_gradients(ours, step)
        loss = sum((each.float() * each.grad).sum() for each in weights_of(ours))
        ours.zero_grad()
        scaler.scale(loss * (torch.inf if step == 1 else 1)).backward()
        scaler.step(ours)
        scaler.update()
    train(theirs, steps=[0, 2])
    assert_close(ours, theirs)
    assert scaler.get_scale() == 128


@pytest.mark.parametrize(
    ("name", "settings"),
    [(name, {"update": update}) for name in NAMES for update in UPDATES]
    + [(name, {"update": "kahan", "state": state}) for name in NAMES[:3] for state in STATES[1:]]
    + [("AdamW", {"amsgrad": True})],
)
def test_resumes_bit_for_bit(name, settings):
    first = make(name, parameters_for(name, BF16), seed=5, **settings)
    train(first)
    loaded = make(name, copy.deepcopy(weights_of(first)))
    loaded.load_state_dict(reloaded(first.state_dict()))
    twin = make(name, copy.deepcopy(weights_of(first)))
    twin.load_state_dict(first.state_dict())
    others = loaded, twin, copy.deepcopy(first), pickle.loads(pickle.dumps(first))
    train(first, *others, steps=range(5, 9))
    for other in others:
        assert_same(other, first)


@pytest.mark.parametrize(
    ("name", "state"), [(name, "float") for name in NAMES] + [("SGD", "block8")]
)
def test_exchanges_state_with_pytorch(name, state):
    ours, theirs = pair(name, own={"state": state})
    train(theirs)
    for a, b in zip(weights_of(ours), weights_of(theirs), strict=True):
        a.data.copy_(b)
    ours.load_state_dict(reloaded(theirs.state_dict()))
    train(ours, theirs, steps=[5])
    assert ours.param_groups[0]["state"] == state
    assert_close(ours, theirs, atol=0.01 if state == "block8" else None)
    if state == "float":
        theirs.load_state_dict(reloaded(ours.state_dict()))
        train(ours, theirs, steps=[6])
        assert_close(ours, theirs)


def test_state_carries_the_guards():
    first, second = (make("AdamW", parameters_for("AdamW")) for _ in range(2))
    frozen = weights_of(first)[1].requires_grad_(False)
    guard = _guards.guard_of(frozen, 0)
    guard.words = [1] * len(guard.words)
    _guards.restore(weights_of(second)[0], _guards.state_of(frozen))
    second.load_state_dict(reloaded(first.state_dict()))
    assert _guards.state_of(weights_of(second)[0]) is None
    assert _guards.guard_of(weights_of(second)[1], 0).words == guard.words


@pytest.mark.parametrize(
    ("name", "state"), [(name, "float") for name in NAMES] + [("AdamW", "block8")]
)
def test_only_the_seed_decides_the_rounding(name, state):
    def run(threads, seed):
        torch.set_num_threads(threads)
        torch.manual_seed(threads)
        weights = [nn.Parameter(noise((130, 700), 0, BF16))]
        train(make(name, weights, update="stochastic_update", state=state, seed=seed), steps=[0, 1])
        return weights[0]

    threads = torch.get_num_threads()
    try:
        assert torch.equal(run(1, seed=0), run(3, seed=0))
        assert not torch.equal(run(1, seed=0), run(1, seed=1))
    finally:
        torch.set_num_threads(threads)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("AdamW", {"lr": -1}),
        ("AdamW", {"update": "nearest"}),
        ("AdamW", {"state": "int8"}),
        ("AdamW", {"seed": -1}),
        ("Muon", {"state": "block8"}),
    ],
)
def test_refuses_bad_settings(name, settings):
    with pytest.raises(ValueError):
        make(name, parameters_for(name), **settings)


def test_refuses_a_bad_group():
    optimizer = make("Muon", parameters_for("Muon"))
    with pytest.raises(ValueError, match="update"):
        optimizer.add_param_group({"params": torch.ones(2, 2), "update": "nearest"})
    optimizer.add_param_group({"params": torch.ones(2)})
    with pytest.raises(ValueError, match="2D"):
        train(optimizer)


@pytest.mark.parametrize("name", NAMES[1:])
def test_refuses_sparse_gradients_before_any_weight_changes(name):
    optimizer = make(name, parameters_for(name))
    give_gradients(optimizer, 0)
    weights_of(optimizer)[1].grad = weights_of(optimizer)[1].grad.to_sparse()
    with pytest.raises(RuntimeError, match="does not support sparse gradients"):
        optimizer.step()
    assert_same(optimizer, make(name, parameters_for(name)))


@pytest.mark.parametrize(
    ("name", "state"), [(name, "float") for name in NAMES] + [("AdamW", "block8")]
)
def test_refuses_the_state_of_another_shape(name, state):
    small, large = (make(name, [torch.ones(n, 40)], state=state) for n in (1, 50))
    train(small)
    large.load_state_dict(small.state_dict())
    with pytest.raises(RuntimeError, match="parameter"):
        train(large)


def test_refuses_weights_without_memory():
    optimizer = make("AdamW", [torch.ones(64)])
    train(optimizer)
    weights_of(optimizer)[0].untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="not allocated"):
        optimizer.step()
