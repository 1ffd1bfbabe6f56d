"""The models that `scripts/bench torch` trains, each with its batches of real data."""

import gzip
import runpy
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import nn

DIGITS = Path(__file__).resolve().parent.parent / "examples/mnist/sample"
CLASSES = 10

transformers.logging.set_verbosity_error()  # It would list the weights of each new head.
transformers.logging.disable_progress_bar()


@dataclass
class Task:
    model: Any
    loss: Callable[..., torch.Tensor]  # of the model, and of one row of each tensor of `samples`
    samples: tuple[torch.Tensor, ...]
    batch_size: int


@dataclass
class Request:
    """A size is a number of tokens, or the side of an image."""

    text: str
    batch_size: int | None
    size: int | None
    dtype: torch.dtype


def load(name: str, request: Request) -> Task:
    if name == "perceptron":
        return perceptron(request)
    if ".py:" in name:
        return own_model(*name.rsplit(":", 1))
    if name.startswith("timm/"):
        import timm  # which would add to every other model's memory

        model = timm.create_model(f"hf-hub:{name}", pretrained=True, num_classes=CLASSES)
        return image_classifier(model, lambda logits: logits, request)
    config = transformers.AutoConfig.from_pretrained(name)
    if type(config) in transformers.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING:
        model = pretrained(
            transformers.AutoModelForImageClassification, name, request, num_labels=CLASSES
        )
        return image_classifier(model, lambda output: output.logits, request)
    if type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING:
        return text_classifier(name, request)
    return language_model(name, request)


def pretrained(kind: Any, name: str, request: Request, **options: object) -> Any:
    return kind.from_pretrained(name, dtype=request.dtype, ignore_mismatched_sizes=True, **options)


def passages(name: str, text: str, length: int) -> torch.Tensor:
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokens = tokenizer(Path(text).read_text(), add_special_tokens=False, verbose=False).input_ids
    return torch.tensor(tokens).unfold(0, length, length)


def digits() -> tuple[torch.Tensor, torch.Tensor]:
    images, labels = (
        torch.tensor(bytearray(gzip.decompress((DIGITS / name).read_bytes())[header:]))
        for name, header in (("train-images-idx3-ubyte.gz", 16), ("train-labels-idx1-ubyte.gz", 8))
    )
    return images.view(-1, 1, 28, 28) / 128 - 1, labels.long()


def language_model(name: str, request: Request) -> Task:
    return Task(
        pretrained(transformers.AutoModelForCausalLM, name, request),
        lambda model, tokens: model(tokens, labels=tokens, use_cache=False).loss,
        (passages(name, request.text, request.size or 256),),
        request.batch_size or 4,
    )


def text_classifier(name: str, request: Request) -> Task:
    """It learns which tenth of the text a passage is from."""
    tokens = passages(name, request.text, request.size or 64)
    return Task(
        pretrained(
            transformers.AutoModelForSequenceClassification, name, request, num_labels=CLASSES
        ),
        lambda model, tokens, labels: model(tokens, labels=labels).loss,
        (tokens, torch.arange(len(tokens)) * CLASSES // len(tokens)),
        request.batch_size or 32,
    )


def image_classifier(model: Any, logits_of: Callable[[Any], Any], request: Request) -> Task:
    def loss(model: Any, images: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        enlarged = F.interpolate(images, request.size or 224, mode="bilinear").repeat(1, 3, 1, 1)
        return F.cross_entropy(logits_of(model(enlarged)), labels)

    return Task(model, loss, digits(), request.batch_size or 8)


def perceptron(request: Request) -> Task:
    width = request.size or 64
    layers = nn.Linear(784, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU()
    return Task(
        nn.Sequential(nn.Flatten(), *layers, nn.Linear(width, CLASSES)),
        lambda model, images, labels: F.cross_entropy(model(images), labels),
        digits(),
        request.batch_size or 32,
    )


def own_model(file: str, function: str) -> Task:
    """The function returns a model, and a function that computes that model's loss on a batch."""
    model, loss = runpy.run_path(file)[function]()
    return Task(model, lambda model, _: loss(model), (torch.zeros(2),), 1)
