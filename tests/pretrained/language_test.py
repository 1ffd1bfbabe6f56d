"""scripts/demo finetune on real models, beside transformers."""

import json
import shutil
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

from huggingface_hub import snapshot_download
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

ROOT = Path(__file__).resolve().parents[2]
sys.path.append(str(ROOT / "bench"))
from finetune_peer import finetune  # noqa: E402

TEXT = str(ROOT / "LICENSE")
CONTEXT = 64
# Rounded weights take a few steps to feel a master's first updates, so autocast is their peer.
RUNS = [("fp32", "fp32", 0.001), ("mixed_bf16", "autocast", 0.03), ("mixed_int8", "autocast", 0.1)]


class LanguageModels(unittest.TestCase):
    def folder(self):
        return Path(self.enterContext(tempfile.TemporaryDirectory()))

    def ours(self, model, precision, out, **more):
        flags = {"model": model, "data": TEXT, "context": CONTEXT, "batch-size": 2, "steps": 5}
        flags |= {"precision": precision, "out": out, "json": out / "runs.json", "sample": 8} | more
        command = [ROOT / "scripts/demo", "finetune", *(f"--{k}={v}" for k, v in flags.items())]
        subprocess.run(command, check=True)
        return json.loads((out / "runs.json").read_text())["runs"][0]

    def check(self, model):
        for precision, peer, tolerance in RUNS:
            out = self.folder()
            ours = self.ours(model, precision, out)
            batches = [step["samples"] for step in ours["history"]]
            theirs = finetune(model, TEXT, CONTEXT, peer, batches, True)
            for key in ("first_validation_loss", "validation_loss"):
                self.assertAlmostEqual(ours[key], theirs[key], delta=tolerance)
            for step, loss in zip(ours["history"], theirs["losses"], strict=True):
                self.assertAlmostEqual(step["loss"], loss, delta=tolerance)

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
        self.check_lora("HuggingFaceTB/SmolLM2-135M-Instruct")

    def test_smollm2(self):
        self.check("HuggingFaceTB/SmolLM2-135M-Instruct")

    def test_distilgpt2(self):
        # Without dropout, whose masks are not PyTorch's.
        files = ["*.json", "merges.txt", "model.safetensors"]
        model = self.folder()
        shutil.copytree(
            snapshot_download("distilbert/distilgpt2", allow_patterns=files),
            model,
            dirs_exist_ok=True,
        )
        config = json.loads((model / "config.json").read_text())
        config |= dict.fromkeys(["attn_pdrop", "embd_pdrop", "resid_pdrop"], 0.0)
        (model / "config.json").write_text(json.dumps(config))
        self.check(str(model))
        self.check_lora(str(model))
