"""The gradients of whole models against PyTorch's own."""

import pytest
import timm
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch_support import BF16, VOCABULARY, accelerated, distance, gradients, ran, tokens

pytestmark = pytest.mark.usefixtures("any_size")

SIZES = {"hidden_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
WIDE = {"intermediate_size": 256}
GROUPED = WIDE | {"num_key_value_heads": 2, "head_dim": 32}
SEQ2SEQ = {"decoder_layers": 2, "decoder_attention_heads": 4}
SEQ2SEQ |= {"encoder_ffn_dim": 256, "decoder_ffn_dim": 256}
FUSED = "linear_cross_entropy"

# The model type, its settings, and the operations that must run in lowprec beside `linear`.
DECODERS = {
    "llama": (GROUPED, {"attention", "rms_norm", "silu", FUSED}),
    "mistral": (GROUPED | {"sliding_window": 20}, {"attention", FUSED}),
    "qwen3": (GROUPED, {"attention", "rms_norm", FUSED}),
    "gemma2": (GROUPED | {"sliding_window": 20}, {"rms_norm", "gelu", "logits"}),  # capped logits
    "granite": (GROUPED | {"logits_scaling": 4.0}, {"attention", "logits"}),
    "gpt2": ({}, {"attention", "gelu", "layer_norm", FUSED}),
    "gpt_neox": (WIDE, {"attention", "gelu", FUSED}),
    "opt": ({"ffn_dim": 256, "word_embed_proj_dim": 128}, {"attention", FUSED}),
    "phi": (WIDE, {"attention", FUSED}),
    "falcon": ({}, {"attention", FUSED}),
    "bloom": ({}, {"layer_norm", FUSED}),
}
ENCODERS = {
    "bert": (WIDE, {"attention", "gelu", "layer_norm", FUSED}),
    "distilbert": ({"hidden_dim": 256}, {"attention", FUSED}),
    "modernbert": (WIDE | {"local_attention": 16}, {"attention", FUSED}),
    "deberta-v2": (WIDE, {"gelu"}),
}
ENCODER_DECODERS = {
    "t5": ({"d_ff": 256, "d_kv": 32, "decoder_start_token_id": 0}, {"rms_norm", FUSED}),
    "bart": (SEQ2SEQ, {"attention", "layer_norm"}),
}
VISION = {
    "vit": (SIZES | WIDE | {"image_size": 64, "patch_size": 8}, {"attention", "conv2d"}),
    "dinov2": (SIZES | {"image_size": 64, "patch_size": 8}, {"attention", "conv2d"}),
    "convnext": ({"hidden_sizes": [32, 64], "depths": [1, 1], "num_stages": 2}, {"conv2d"}),
    "swin": ({"image_size": 64, "depths": [2], "num_heads": [3], "window_size": 4}, {"gelu"}),
}
LANGUAGE = {
    name: (kind, *entry)
    for kind, table in [
        (transformers.AutoModelForCausalLM, DECODERS),
        (transformers.AutoModelForMaskedLM, ENCODERS),
        (transformers.AutoModelForSeq2SeqLM, ENCODER_DECODERS),
    ]
    for name, entry in table.items()
}


def build(kind, name, settings):
    """In `eval` mode, since the two libraries draw different masks for dropout."""
    torch.manual_seed(0)
    return kind.from_config(transformers.AutoConfig.for_model(name, **settings)).eval()


def language_task(name, padding):
    kind, settings, operations = LANGUAGE[name]
    ids = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    mask = torch.arange(48) < torch.tensor([[48], [31], [7]])
    mask = {"left": mask.flip(1), "right": mask, "no": torch.ones_like(mask)}[padding]
    x = tokens(shape=mask.shape) * mask
    labels = x.masked_fill(~mask | ~mask.roll(1, 1), -100)

    def loss(model):
        return model(input_ids=x, attention_mask=mask.long(), labels=labels).loss

    return build(kind, name, SIZES | ids | settings), loss, operations


def check(model, loss, operations):
    expected = gradients(model, loss)
    # The exact arithmetic shows any mistake of the binding's, down to a single parameter.
    exact = accelerated(model, matmul="as_stored")
    found = gradients(exact, loss)
    assert found.keys() == expected.keys()
    floor = 1e-5 * max(each.norm() for each in expected.values())
    for name, each in expected.items():
        assert (found[name] - each).norm() <= 1e-3 * each.norm() + floor, name
    assert float(loss(exact).detach()) == pytest.approx(float(loss(model).detach()), rel=1e-5)

    fast = accelerated(model)
    assert distance(gradients(fast, loss).values(), expected.values()) < 0.1
    assert ran(fast) >= operations


@pytest.mark.parametrize("padding", ["no", "left", "right"])
@pytest.mark.parametrize("name", LANGUAGE)
def test_a_language_model(name, padding):
    model, loss, operations = language_task(name, padding)
    check(model, loss, {"linear", *operations})


@pytest.mark.parametrize("name", VISION)
def test_a_vision_model(name):
    settings, operations = VISION[name]
    model = build(transformers.AutoModelForImageClassification, name, settings)
    images, labels = torch.randn(4, 3, 64, 64), torch.tensor([0, 1, 1, 0])
    check(model, lambda model: model(images, labels=labels).loss, {"linear", *operations})


@pytest.mark.parametrize("name", ["test_convnext", "test_efficientnet_ln", "test_vit"])
def test_a_model_of_timm(name):
    torch.manual_seed(0)
    model = timm.create_model(name, num_classes=4).eval()
    images = torch.randn(4, 3, 160, 160)
    check(model, lambda model: F.cross_entropy(model(images), torch.arange(4)), {"conv2d"})


def test_the_transformer_of_torch_nn():
    torch.manual_seed(0)
    model = nn.Transformer(128, 4, 1, 1, 256, dropout=0, activation="gelu", batch_first=True)
    source, target, wanted = torch.randn(3, 3, 48, 128)
    masks = {
        "src_key_padding_mask": torch.arange(48) >= torch.tensor([[48], [31], [7]]),
        "tgt_mask": nn.Transformer.generate_square_subsequent_mask(48),
    }
    operations = {"linear", "attention", "layer_norm", "gelu"}
    check(model, lambda model: F.mse_loss(model(source, target, **masks), wanted), operations)


@pytest.mark.parametrize("autocasts", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, BF16])
@pytest.mark.parametrize("name", ["llama", "gpt2", "bert", "t5"])
def test_bfloat16_and_autocast(name, dtype, autocasts):
    model, plain_loss, operations = language_task(name, "right")
    expected = gradients(model.to(dtype).float(), plain_loss)

    def loss(model):
        with torch.autocast("cpu", BF16, enabled=autocasts):
            return plain_loss(model)

    fast = accelerated(model.to(dtype))
    assert distance(gradients(fast, loss).values(), expected.values()) < 0.1
    assert ran(fast) >= operations
    assert loss(fast).dtype == loss(model).dtype
