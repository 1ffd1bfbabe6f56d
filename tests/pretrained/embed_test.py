"""The example embed on MiniLM, beside transformers. EMBED names its program."""

import re
import sys
import unittest
from pathlib import Path

import torch
from transformers import AutoModel

ROOT = Path(__file__).resolve().parents[2]
sys.path += [str(ROOT / "bench"), str(ROOT / "tests/examples")]
from embed_peer import Siamese  # noqa: E402
from embed_running import NO_DROPOUT, Running, embed, relative_error  # noqa: E402

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
PAIRS = embed.read_pairs(ROOT / "examples/embed/times.tsv", [])


def computed_by_transformers(folder, kind, batch):
    peer = Siamese(str(folder), kind, 0)
    peer.loss(**batch).backward()
    gradients = {name: each.grad.numpy() for name, each in peer.net.named_parameters()}
    return {"embeddings": peer.embed(batch["anchors"]).detach().numpy()}, gradients


class MiniLM(Running):
    def test_embeddings_and_gradients(self):
        model = embed.Encoder(MINILM)
        model.fetch_weights()
        folder = self.copy_of(model.folder, **NO_DROPOUT)
        batch = model.batch_of(PAIRS[:32])
        exact = computed_by_transformers(folder, "fp32", batch)
        autocast = computed_by_transformers(folder, "autocast", batch)
        print("autocast", *map(relative_error, autocast, exact))
        limits = {"fp32": (1e-5, 1e-4), "mixed_bf16": (0.02, 0.05), "mixed_int8": (0.04, 0.12)}
        for precision, wanted in limits.items():
            _, *ours = self.gradients(self.trainer(folder, "--precision", precision), batch)
            errors = list(map(relative_error, ours, exact))
            print(precision, *errors)
            for error, limit in zip(errors, wanted, strict=True):
                self.assertLess(error, limit, precision)

    def test_the_default_run_learns_and_transformers_loads_it(self):
        out = self.folder()
        said = self.launch("--out", out)
        before, after = map(float, re.findall(r"held-out loss ([\d.]+)", said))
        self.assertLess(after, before / 2, said)
        _, report = AutoModel.from_pretrained(out, output_loading_info=True)
        self.assertFalse(any(report.values()), report)

        flags = embed.parse_flags(self.arguments())
        held_out = embed.split(PAIRS, flags)[1]
        peer, model = Siamese(str(out), "fp32", 0), embed.Encoder(str(out))
        with torch.no_grad():
            batches = embed.in_batches(held_out, flags.batch_size)
            total = sum(peer.loss(**model.batch_of(each)).item() * len(each) for each in batches)
        self.assertAlmostEqual(total / len(held_out), after, delta=0.03)


if __name__ == "__main__":
    unittest.main()
