"""The deferred logits of a language model, and the fused loss."""

import copy
import gc
import io
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch_support import VOCABULARY, accelerated, distance, gradient_distance, ran, tokens

import lowprec.torch

X, LABELS = tokens(0, (4, 33)), tokens(1, (4, 33))
FUSED = "linear_cross_entropy"

pytestmark = pytest.mark.usefixtures("any_size")


@pytest.fixture
def model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Embedding(VOCABULARY, 64), nn.Linear(64, VOCABULARY))


@pytest.fixture
def fast(model):
    return accelerated(model, matmul="as_stored")


def flat_loss(logits, labels=LABELS, **options):
    return F.cross_entropy(logits.reshape(-1, VOCABULARY), labels.flatten(), **options)


def halved_in_place(logits):
    view = logits.view(-1, VOCABULARY)
    logits[1:] *= 0.5
    return flat_loss(view)


def halved_after_a_copy(logits):
    kept = logits.clone()
    logits.mul_(0.5)
    return flat_loss(kept)


def with_a_hook(logits):
    logits.register_hook(lambda gradient: gradient.clamp(-1e-3, 1e-3))
    return flat_loss(logits)


def with_new_data(logits):
    logits.data = logits.data * 3
    return flat_loss(logits)


def with_a_hook_that_transposes(logits):
    square = logits[:, :4]
    square.register_hook(lambda gradient: gradient.transpose(0, 1))
    return flat_loss(square, LABELS[:, :4])


def read_after_the_loss(logits):
    return flat_loss(logits) + logits.logsumexp(-1).square().mean()


# These never compute the logits.
FUSED_LOSSES = {
    "flat": flat_loss,
    "shifted": lambda logits: flat_loss(logits[:, :-1].contiguous().float(), LABELS[:, 1:]),
    "last token": lambda logits: F.cross_entropy(logits[:, -1], LABELS[:, -1]),
    "transposed": lambda logits: nn.CrossEntropyLoss()(logits.transpose(1, 2), LABELS),
    "time first": lambda logits: flat_loss(logits.transpose(0, 1), LABELS.T),
    "scaled sum": lambda logits: flat_loss(logits, reduction="sum") / -7,
    "ignored": lambda logits: flat_loss(logits, LABELS % 3, ignore_index=1),
    "smoothed": lambda logits: flat_loss(logits, label_smoothing=0.1),
}
OTHER_LOSSES = {
    "scaled": lambda logits: flat_loss(logits / 3),
    "capped": lambda logits: flat_loss(logits.tanh()),
    "some classes": lambda logits: F.cross_entropy(logits[0, :, :9], LABELS[0] % 9),
    "weighted": lambda logits: flat_loss(logits, weight=torch.arange(VOCABULARY) + 1.0),
    "each token": lambda logits: flat_loss(logits, reduction="none").square().mean(),
    "soft labels": lambda logits: F.cross_entropy(logits[0], torch.eye(33, VOCABULARY)),
    "two losses": lambda logits: flat_loss(logits) + flat_loss(logits, X),
    "keywords": lambda logits: F.cross_entropy(target=LABELS[0], input=logits[0]),
    "in doubles": lambda logits: flat_loss(logits.double()),
    "halved in place": halved_in_place,
    "halved after a copy": halved_after_a_copy,
    "with a hook": with_a_hook,
    "with new data": with_new_data,
    "with a hook that transposes": with_a_hook_that_transposes,
    "compiled": lambda logits: torch.compile(flat_loss, backend="aot_eager")(logits),
    "read after the loss": read_after_the_loss,
}


@pytest.mark.parametrize("name", FUSED_LOSSES | OTHER_LOSSES)
def test_a_loss_and_its_gradients(model, fast, name):
    loss = (FUSED_LOSSES | OTHER_LOSSES)[name]
    assert gradient_distance(fast, model, lambda model: loss(model(X))) < 1e-4
    assert distance(loss(fast(X)), loss(model(X))) < 1e-5
    if name in FUSED_LOSSES:
        assert ran(fast) == {FUSED}


def saved_and_loaded(tensor):
    torch.save(tensor, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@pytest.mark.parametrize(
    "read",
    [
        lambda logits: logits + 0,
        lambda logits: logits.data.clone(),
        lambda logits: torch.from_numpy(logits.detach().numpy()),
        lambda logits: torch.from_dlpack(logits.detach()),
        lambda logits: torch.tensor(logits[1, 2:4].tolist()),
        lambda logits: torch.tensor(logits[1, 2, 3].item()),
        lambda logits: torch.cat([logits, logits]),
        lambda logits: copy.deepcopy(logits.detach()),
        lambda logits: saved_and_loaded(logits.detach()),
        lambda logits: logits.topk(3).values,
        lambda logits: torch.from_dlpack(torch.to_dlpack(logits.detach())),
        torch.inference_mode()(lambda logits: logits[:, :-1].softmax(-1)),
    ],
)
def test_logits_that_are_read_after_the_step_are_those_of_the_forward(model, fast, read):
    logits = fast(X)
    flat_loss(logits).backward()
    torch.optim.SGD(fast.parameters(), lr=100).step()
    assert ran(fast) == {FUSED}
    assert distance(read(logits), read(model(X))) < 1e-5


def test_printing_logits_shows_their_values(model, fast):
    assert f"{fast(X)[0, 0, 0]:.3f}" == f"{model(X)[0, 0, 0]:.3f}"
    assert repr(fast(X).detach()) == repr(model(X).detach())


def test_the_gradient_of_the_logits_can_be_kept(model, fast):
    found, expected = fast(X), model(X)
    for logits in found, expected:
        logits.retain_grad()
        flat_loss(logits).backward()
    assert distance(found.grad, expected.grad) < 1e-5


def test_the_gradient_of_the_logits_can_be_sent_through_another_forward(model, fast):
    def loss(model):
        logits = model(X)
        (gradient,) = torch.autograd.grad(flat_loss(logits), logits)
        return torch.autograd.grad(model(LABELS), model[1].weight, gradient)

    assert distance(loss(fast), loss(model)) < 1e-5


def test_taking_the_memory_of_unread_logits_raises(fast):
    other = torch.zeros(1)
    with pytest.raises(RuntimeError, match="has not computed these logits"):
        other.data = fast(X)
        other.sum()


def test_a_second_backward_needs_the_graph_kept(fast):
    loss = flat_loss(fast(X))
    loss.backward(retain_graph=True)
    once = fast[1].weight.grad.clone()
    loss.backward()
    assert distance(fast[1].weight.grad, 2 * once) < 1e-6
    with pytest.raises(RuntimeError, match="second time"):
        loss.backward()


def test_labels_out_of_range_and_all_ignored(fast):
    with pytest.raises(IndexError, match="out of bounds"):
        flat_loss(fast(X), LABELS + VOCABULARY)
    with pytest.raises(ValueError, match="batch_size"):
        flat_loss(fast(X), LABELS[1:])
    assert flat_loss(fast(X), LABELS * 0 - 100).isnan()


def test_a_loss_that_is_kept_holds_no_copy_of_the_weights(fast):
    gc.disable()
    try:
        logits = fast(X)
        snapshot = weakref.ref(logits.origin[0].weight)
        loss = flat_loss(logits)
        loss.backward()
        del logits
        assert snapshot() is None and loss.grad_fn is not None
    finally:
        gc.enable()


def test_the_sparse_gradient_has_no_bias(model):
    with torch.no_grad():
        model[1].weight *= 5  # so that a few classes are likely, as in a trained model
    fast, x = lowprec.torch.accelerate(copy.deepcopy(model)), tokens(0, (8, 64))

    def gradient(model):
        return torch.autograd.grad(flat_loss(model(x), x), model[1].weight)[0]

    draws = torch.stack([gradient(fast) for _ in range(8)])
    assert distance(draws[0], gradient(model)) < 0.03
    assert distance(draws.mean(0), gradient(model)) < 0.01 and ran(fast) == {FUSED}
