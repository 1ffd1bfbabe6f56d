"""The installed `lowprec finetune`, and what transformers and peft make of its results."""

import importlib.metadata
import json
import shutil
import subprocess
import sys
from pathlib import Path

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

ROOT = Path(__file__).resolve().parents[2]
MODELS = ROOT / "tests/examples/tiny_models"
TEXT = ROOT / "LICENSE"
CONTEXT = 32
# The command computes in 16 and 8 bits, and the peers in fp32.
TOLERANCE = 0.01


def lowprec(*arguments):
    command = [Path(sys.executable).with_name("lowprec"), *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, check=False)


def finetune(out, *flags):
    """Returns the validation losses before and after."""
    flags = ["--data", TEXT, "--context", CONTEXT, "--split", "end", "--out", out, *flags]
    done = lowprec("finetune", *flags)
    assert done.returncode == 0, done.stderr
    record = json.loads((out / "finetune_run.json").read_text())
    return record["validations"][0]["loss"], record["validation_loss"]


def model_folder(name, tmp_path):
    for part in (name, "tokenizer"):
        shutil.copytree(MODELS / part, tmp_path / name, dirs_exist_ok=True)
    return tmp_path / name


def loaded(folder, kind=transformers.AutoModelForCausalLM):
    return kind.from_pretrained(folder, dtype=torch.float32)


def loss_of(net):
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(MODELS / "tokenizer")
    tokens = torch.tensor(tokenizer(TEXT.read_text())["input_ids"])
    windows = tokens[len(tokens) * 9 // 10 :].unfold(0, CONTEXT, CONTEXT)
    with torch.no_grad():
        return pytest.approx(float(net.eval()(windows, labels=windows).loss), abs=TOLERANCE)


@pytest.mark.parametrize("name, more", [("gpt2", []), ("qwen3", []), ("gemma3", ["--epochs", 3])])
def test_the_defaults_improve_a_model_which_transformers_loads(name, more, tmp_path):
    model, out = model_folder(name, tmp_path), tmp_path / "out"
    before, after = finetune(out, "--model", model, *more)
    assert after < before - 3 * TOLERANCE
    assert (before, after) == (loss_of(loaded(model)), loss_of(loaded(out)))


@pytest.mark.parametrize("name", ["gpt2", "llama", "gemma3"])
def test_peft_loads_chosen_layers_with_trained_tokens(name, tmp_path):
    model, out = model_folder(name, tmp_path), tmp_path / "out"
    layers = "c_attn,mlp.c_proj" if name == "gpt2" else "k_proj,gate_proj"
    flags = ["--lora", 2, "--lora-layers", layers, "--train-tokens", "e", "Ġ", "--lr", 0.01]
    before, after = finetune(out, "--model", model, *flags, "--epochs", 4)
    assert after < before - 10 * TOLERANCE
    assert after == loss_of(peft.PeftModel.from_pretrained(loaded(model), out))


def test_an_adapter_that_peft_saved_goes_on(tmp_path):
    model, saved, out = model_folder("qwen3", tmp_path), tmp_path / "saved", tmp_path / "out"
    torch.manual_seed(0)
    settings = {"r": 3, "lora_alpha": 5, "use_rslora": True, "layers_to_transform": [1]}
    settings["trainable_token_indices"] = [69, 0]
    net = peft.get_peft_model(loaded(model), peft.LoraConfig(task_type="CAUSAL_LM", **settings))
    for each in filter(lambda each: each.requires_grad, net.parameters()):
        torch.nn.init.normal_(each, std=0.3)
    net.save_pretrained(saved)
    before, after = finetune(out, "--model", saved)
    assert before == loss_of(net) and before != loss_of(loaded(model))
    assert after < before and after == loss_of(loaded(out, peft.AutoPeftModelForCausalLM))
    names = (load_file(each / "adapter_model.safetensors").keys() for each in (saved, out))
    assert [each.split(".")[2] for each in next(names) ^ next(names)] == ["lm_head"]


@pytest.mark.parametrize("holds", ["another", "the same", "only it"])
def test_a_tied_config_beside_an_output_layer_loads_as_in_transformers(holds, tmp_path):
    model, out = model_folder("qwen2", tmp_path), tmp_path / "out"
    weights = load_file(model / "model.safetensors")
    table = weights["model.embed_tokens.weight"]
    weights["lm_head.weight"] = table.flip(0) if holds == "another" else table.clone()
    if holds == "only it":
        del weights["model.embed_tokens.weight"]
    save_file(weights, model / "model.safetensors", {"format": "pt"})
    assert finetune(out, "--model", model) == (loss_of(loaded(model)), loss_of(loaded(out)))
    assert loaded(out).config.tie_word_embeddings == (holds != "another")


def test_it_says_its_version_and_what_this_installation_lacks(tmp_path):
    assert lowprec("--version").stdout == f"lowprec {importlib.metadata.version('lowprec')}\n"
    flags = ["finetune", "--model", model_folder("gpt2", tmp_path), "--data", TEXT]
    for more in (["--precision", "mixed_fp8"], ["--ranks", 2]):
        assert "in a clone of lowprec" in lowprec(*flags, *more).stderr
