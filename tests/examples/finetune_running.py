"""Runs finetune on the models of make_tiny_models.py.

LOWPREC_FINETUNE_PROGRAM names its program.
"""

import contextlib
import io
import json
import os
import shutil
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path
from unittest import mock

import safetensors

ROOT = Path(__file__).resolve().parents[2]
sys.path.insert(0, str(ROOT / "python"))
os.environ["PYTHONPATH"] = sys.path[0]
from lowprec_finetune import command, plan  # noqa: E402

MODELS = Path(__file__).with_name("tiny_models")
TEXT = ROOT / "LICENSE"
CONTEXT = 32
DROPOUT = {"attn_pdrop": 0.2, "embd_pdrop": 0.2, "resid_pdrop": 0.2}
# As the recorded runs of transformers train.
AS_RECORDED = ("--schedule", "constant", "--lr", 1e-4, "--split", "end", "--keep", "last")
USUAL = ("--data", TEXT, "--context", CONTEXT, "--precision", "fp32", "--sample", 8, *AS_RECORDED)
CHAT_CONTEXT = 48
FOR_CHATS = ["--context", CHAT_CONTEXT, "--batch-size", 12]
LORA = ["--precision", "lean", "--lora", 2, "--base", "nvfp4"]
LEANEST = ["--precision", "pure_bf16", "--matmul", "block_int8", "--state", "block8"]


def chat(*turns):
    roles = ["user", "assistant"]
    return [{"role": roles[i % 2], "content": each} for i, each in enumerate(turns)]


def amend(path, **settings):
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))


def losses_of(run):
    steps = [step["loss"] for step in run["history"]]
    return [run["first_validation_loss"], *steps, run["validation_loss"]]


def contents(folder):
    files = (each for each in folder.rglob("*") if each.is_file())
    return {str(each.relative_to(folder)): each.read_bytes() for each in files}


def state_in(checkpoint):
    """Without its settings, which differ between runs that were to end at different steps."""
    tensors = safetensors.deserialize(checkpoint.read_bytes())
    return {name: tensor for name, tensor in tensors if name != "run@settings"}


class Running(unittest.TestCase):
    usual = (*USUAL, "--steps", 2)

    def folder(self):
        return Path(self.enterContext(tempfile.TemporaryDirectory(prefix="tuned é ")))

    def file(self, name, content):
        path = self.folder() / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    def lines(self, *records):
        return self.file("data.jsonl", "".join(json.dumps(each) + "\n" for each in records))

    def chats(self):
        """Of many lengths. Some are split, and so have pieces that end in a question."""
        words = TEXT.read_text().split()[20:]
        turns = [" ".join(words[3 * i :][: 1 + i * i % 7]) for i in range(120)]
        return self.lines(
            *({"messages": chat(*turns[4 * i :][: 2 + i % 2 * 2])} for i in range(30))
        )

    def model(self, name, **settings):
        folder = self.folder()
        for part in (name, "tokenizer"):
            shutil.copytree(MODELS / part, folder, dirs_exist_ok=True)
        amend(folder / "config.json", **settings)
        return folder

    def flags_with(self, flags):
        """A later --data replaces an earlier one, where the command would read both."""
        words = [*map(str, [*self.usual, *flags])]
        while words.count("--data") > 1:
            del words[(first := words.index("--data")) : first + 2]
        return words

    def arguments(self, flags):
        return ["-B", "-m", "lowprec_finetune", "finetune", *self.flags_with(flags)]

    @staticmethod
    def ending_at(step):
        """In place of `make_plan`, for a run that is interrupted there."""
        return lambda *arguments: (plan.make_plan(*arguments)[0], step)

    def launch(self, *flags):
        """In this process, which imports transformers once. Returns any complaint."""
        with (
            mock.patch("signal.signal"),
            contextlib.redirect_stdout(io.StringIO()) as self.said,
            contextlib.redirect_stderr(io.StringIO()),
            tempfile.TemporaryFile("w+") as of_program,
        ):
            stderr = os.dup(2)
            os.dup2(of_program.fileno(), 2)
            try:
                return command.main(self.flags_with(flags))
            except SystemExit as end:
                of_program.seek(0)
                return of_program.read().strip() + ("" if end.code == 1 else str(end.code))
            finally:
                os.dup2(stderr, 2)

    def in_own_process(self, *flags, **options):
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | options
        return subprocess.run([sys.executable, *self.arguments(flags)], check=False, **options)

    def result(self, *flags):
        path = self.folder() / "runs.json"
        self.assertIsNone(self.launch(*flags, "--json", path))
        return json.loads(path.read_text())["runs"][0]

    def losses(self, *flags):
        return losses_of(self.result(*flags))

    def assert_close(self, ours, theirs, tolerance):
        self.assertLess(max(abs(a - b) for a, b in zip(ours, theirs, strict=True)), tolerance)

    def assert_refused(self, words, *flags):
        said = self.launch(*flags) or "nothing was refused"
        self.assertIn(words, said)
        self.assertEqual(len(said.splitlines()), 1, said)
