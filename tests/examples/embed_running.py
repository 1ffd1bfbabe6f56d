"""Runs the example embed, and compares it with what transformers computes."""

import contextlib
import io
import json
import os
import shutil
import sys
import tempfile
import unittest
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file

ROOT = Path(__file__).resolve().parents[2]
sys.path += [str(ROOT / "examples/embed"), str(ROOT / "python")]
import embed  # noqa: E402

MODELS = Path(__file__).with_name("tiny_models")
NO_DROPOUT = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}


def relative_error(ours, theirs):
    """Over all the tensors of `theirs` together."""
    errors = sum(np.square(ours[name] - each).sum() for name, each in theirs.items())
    return float(np.sqrt(errors / sum(np.square(each).sum() for each in theirs.values())))


class Running(unittest.TestCase):
    def folder(self):
        return Path(self.enterContext(tempfile.TemporaryDirectory(prefix="embed é ")))

    def copy_of(self, *sources, **settings):
        folder = self.folder()
        for source in sources:
            shutil.copytree(source, folder, dirs_exist_ok=True)
        config = folder / "config.json"
        config.write_text(json.dumps(json.loads(config.read_text()) | settings))
        return folder

    def tiny_model(self, **settings):
        return self.copy_of(MODELS / "bert", MODELS / "tokenizer", **settings)

    def arguments(self, *flags):
        return [os.environ["EMBED"], *map(str, flags)]

    def launch(self, *flags):
        """Returns what it printed, and any complaint."""
        with contextlib.redirect_stdout(io.StringIO()) as said:
            try:
                embed.main(self.arguments(*flags))
            except SystemExit as end:
                print(end.code)
        return said.getvalue()

    def trainer(self, model, *more):
        flags = embed.parse_flags(self.arguments("--model", model, *more))
        trainer = self.enterContext(contextlib.closing(embed.Trainer(flags.program)))
        trainer.load(embed.Encoder(flags.model), flags)
        return trainer

    def gradients(self, trainer, batch):
        """Also the loss, and the anchors' embeddings."""
        loss = trainer.ask("train", **batch)["loss"]
        folder = self.folder()
        trainer.ask("export gradients", folder=str(folder))
        gradients = load_file(folder / "model.safetensors")
        return loss, {"embeddings": gradients.pop("embeddings")}, gradients
