"""scripts/demo finetune on real models, beside transformers."""

import json
import shutil
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

import torch
from huggingface_hub import snapshot_download
from peft import AutoPeftModelForCausalLM
from safetensors.torch import load_file
from tokenizers import Tokenizer
from transformers import AutoModelForCausalLM, AutoTokenizer

ROOT = Path(__file__).resolve().parents[2]
sys.path.append(str(ROOT / "bench"))
from finetune_peer import finetune  # noqa: E402

TEXT = str(ROOT / "LICENSE")
CONTEXT = 64
# Rounded weights take a few steps to feel a master's first updates, so autocast is their peer.
RUNS = [("fp32", "fp32", 0.001), ("mixed_bf16", "autocast", 0.03), ("mixed_int8", "autocast", 0.1)]
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
COLOURS = {"Door": "red paint", "Roof": "slate grey", "Gate": "old gold", "Shed": "moss green"}


class Running(unittest.TestCase):
    def folder(self):
        return Path(self.enterContext(tempfile.TemporaryDirectory()))

    def ours(self, model, precision, out, **more):
        flags = {"model": model, "data": TEXT, "context": CONTEXT, "batch-size": 2, "steps": 5}
        flags |= {"precision": precision, "out": out, "json": out / "runs.json", "sample": 8}
        flags |= {"schedule": "constant", "lr": 1e-4, "split": "end", "keep": "last"} | more
        command = [ROOT / "scripts/demo", "finetune", *(f"--{k}={v}" for k, v in flags.items())]
        subprocess.run(command, check=True)
        return json.loads((out / "runs.json").read_text())["runs"][0]

    def copy_of(self, name):
        files = snapshot_download(name, allow_patterns=["*.json", "*.txt", "model.safetensors"])
        return shutil.copytree(files, self.folder() / "model")


def amend(path, **settings):
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))


class LanguageModels(Running):
    def check(self, model):
        for precision, peer, tolerance in RUNS:
            out = self.folder()
            ours = self.ours(model, precision, out)
            batches = [step["samples"] for step in ours["history"]]
            theirs = finetune(model, TEXT, CONTEXT, peer, batches, True)
            for key in ("first_validation_loss", "validation_loss"):
                self.assertAlmostEqual(ours[key], theirs[key], delta=tolerance)
            for step, other in zip(ours["history"], theirs["history"], strict=True):
                self.assertAlmostEqual(step["loss"], other["loss"], delta=tolerance)

            exported = finetune(str(out), TEXT, CONTEXT, "fp32", [], True)
            self.assertAlmostEqual(
                exported["validation_loss"], ours["validation_loss"], delta=tolerance
            )
            net = AutoModelForCausalLM.from_pretrained(out)
            net.load_state_dict(load_file(out / "model.safetensors"), strict=True)

    def check_lora(self, model):
        start, tuned = self.folder(), self.folder()
        self.ours(model, "fp32", start, lora=8, steps=0)
        # Adapters start at zero, and need these steps to move the loss well past the tolerance.
        ours = self.ours(model, "fp32", tuned, lora=8, steps=15)
        batches = [step["samples"] for step in ours["history"]]
        self.assertLess(ours["validation_loss"], ours["first_validation_loss"] - 0.003)
        for steps, adapter in ((batches, start), ([], tuned)):
            theirs = finetune(model, TEXT, CONTEXT, "fp32", steps, True, str(adapter))
            self.assertAlmostEqual(ours["validation_loss"], theirs["validation_loss"], delta=0.001)

    def test_smollm2_with_adapters(self):
        self.check_lora(SMOLLM2)

    def test_smollm2(self):
        self.check(SMOLLM2)

    def test_distilgpt2(self):
        # Without dropout, whose masks are not PyTorch's.
        model = self.copy_of("distilbert/distilgpt2")
        amend(model / "config.json", attn_pdrop=0.0, embd_pdrop=0.0, resid_pdrop=0.0)
        self.check(str(model))
        self.check_lora(str(model))


class InUse(Running):
    """The user loads the export, and gives it the prompts that it was trained on."""

    def tuned(self, model, records, precision="mixed_int8", **more):
        data, out = self.folder() / "data.jsonl", self.folder()
        data.write_text("".join(json.dumps(each) + "\n" for each in records))
        flags = {"data": data, "validation": data, "batch-size": len(records), "steps": 30} | more
        return out, self.ours(model, precision, out, **flags)["validation_loss"]

    def assert_answers_and_stops(self, net, tokenizer, prompt, answer):
        written = net.generate(**prompt, max_new_tokens=20, do_sample=False)
        written = written[0, prompt["input_ids"].shape[1] :]
        self.assertEqual(tokenizer.decode(written), answer)

    def test_a_prompt_that_ends_in_a_space(self):
        records = [{"prompt": f"{k} colour: ", "completion": v} for k, v in COLOURS.items()]
        out, _ = self.tuned("distilbert/distilgpt2", records, steps=50)
        net, tokenizer = (
            AutoModelForCausalLM.from_pretrained(out),
            AutoTokenizer.from_pretrained(out),
        )
        self.assertEqual(net.dtype, torch.float32)
        for each in records:
            prompt = tokenizer(each["prompt"], return_tensors="pt")
            self.assert_answers_and_stops(
                net, tokenizer, prompt, each["completion"] + "<|endoftext|>"
            )

    def test_a_base_model_that_learns_a_chat_template(self):
        model = self.copy_of(SMOLLM2)
        amend(model / "tokenizer_config.json", eos_token="<|endoftext|>")
        amend(model / "special_tokens_map.json", eos_token="<|endoftext|>")
        for name in ("config.json", "generation_config.json"):
            amend(model / name, eos_token_id=0)
        chats = [
            [{"role": "user", "content": f"{k} colour?"}, {"role": "assistant", "content": v}]
            for k, v in COLOURS.items()
        ]
        out, _ = self.tuned(model, [{"messages": each} for each in chats], steps=20)
        net, tokenizer = (
            AutoModelForCausalLM.from_pretrained(out),
            AutoTokenizer.from_pretrained(out),
        )
        for asked, answer in chats:
            prompt = tokenizer.apply_chat_template(
                [asked], add_generation_prompt=True, return_tensors="pt"
            )
            self.assert_answers_and_stops(net, tokenizer, prompt, answer["content"] + "<|im_end|>")

    def test_an_adapter_over_four_bits_with_the_tokens_of_the_models_own_file(self):
        records = [
            {"prompt": f"{k}\n\n1. Colour:", "completion": " " + v} for k, v in COLOURS.items()
        ]
        out, loss = self.tuned(SMOLLM2, records, "lean", lora=8, base="nvfp4", lr=0.001, steps=12)
        net = AutoPeftModelForCausalLM.from_pretrained(out, dtype=torch.float32)
        tokenizer = AutoTokenizer.from_pretrained(out)
        own = Tokenizer.from_file(str(self.copy_of(SMOLLM2) / "tokenizer.json"))
        losses = []
        for each in records:
            answer = each["completion"] + "<|im_end|>"
            prompt = tokenizer(each["prompt"], return_tensors="pt")
            self.assert_answers_and_stops(net, tokenizer, prompt, answer)
            asked, given = own.encode(each["prompt"]).ids, own.encode(answer).ids
            logits = net(torch.tensor([asked + given])).logits[0, len(asked) - 1 : -1]
            losses += (-logits.log_softmax(1)[range(len(given)), given]).tolist()
        self.assertAlmostEqual(sum(losses) / len(losses), loss, delta=0.1 * loss)
