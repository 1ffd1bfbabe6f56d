"""scripts/demo embed: fetches a model, tokenizes pairs of sentences, and has main.cpp train."""

import argparse
import contextlib
import itertools
import json
import os
import random
import signal
import statistics
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pairs import Pair, read_pairs

# It reads files and the hub as `lowprec finetune` does.
from lowprec_finetune.model_folder import SMALL_FILES, copy_files, json_in
from lowprec_finetune.pretrained import Pretrained, fetch, quieten_libraries
from lowprec_finetune.replacing import NewFolder
from lowprec_finetune.terminal import Parser, Refused, output, rate, say, within

SENTENCE_FILES = [
    "vocab.txt",
    "modules.json",
    "sentence_bert_config.json",
    "config_sentence_transformers.json",
    "1_Pooling/config.json",
]
SUPPORTED = {"model_type": "bert", "hidden_act": "gelu", "position_embedding_type": "absolute"}
Batch = dict[str, list[list[int]]]  # the tokens of "anchors" and of "positives"


def parse_flags(arguments: list[str]) -> argparse.Namespace:
    summary = "Fine-tunes a BERT sentence encoder on pairs of sentences that belong together."
    parser = Parser(prog="scripts/demo embed", description=summary, allow_abbrev=False)
    add = parser.add_argument
    add("program", help=argparse.SUPPRESS)
    add("--model", default="sentence-transformers/all-MiniLM-L6-v2", help="a hub name or a folder")
    sample = Path(__file__).with_name("times.tsv")
    add("--data", type=Path, default=sample, help="TSV, CSV, JSON or JSON Lines")
    add("--columns", nargs=2, default=[], metavar="NAME", help="where the data has more than two")
    add("--out", type=output, help="a new or empty folder for the model")
    add("--precision", choices=["mixed_int8", "mixed_bf16", "fp32"], default="mixed_int8")
    add("--steps", type=within(0, 2**31), help="default: three epochs")
    add("--batch-size", type=within(2, 4096), default=32, help="pairs in a step")
    add("--lr", type=rate, default=5e-5, help="the learning rate")
    add("--seed", type=within(0, 2**63 - 1), default=0, help="fixes the split, order and dropout")
    add("--threads", type=within(1, 1024), default=0, help="default: all cores")
    return parser.parse_args(arguments)


class Encoder(Pretrained):
    def __init__(self, name: str) -> None:
        super().__init__(name)
        for key, wanted in (SUPPORTED | {"is_decoder": False}).items():
            if (found := self.config.get(key, wanted)) != wanted:
                raise Refused(f"{name} has the {key} {json.dumps(found)}; only BERT is supported")
        fetch(name, SENTENCE_FILES)
        pooling = json_in(self.folder / "1_Pooling/config.json")
        modes = [key for key, is_on in pooling.items() if key.startswith("pooling_mode") and is_on]
        is_mean = modes == ["pooling_mode_mean_tokens"] or pooling.get("pooling_mode") == "mean"
        modules = self.folder / "modules.json"
        if (pooling and not is_mean) or (modules.exists() and b"Dense" in modules.read_bytes()):
            raise Refused(f"the embedding of {name} is not the plain mean of its tokens' outputs")
        self.tokenizer = self.load_tokenizer()
        longest = self.config.get("max_position_embeddings", 512)
        wanted_length = json_in(self.folder / "sentence_bert_config.json").get("max_seq_length")
        self.max_tokens = min(wanted_length or longest, longest)

    def batch_of(self, pairs: list[Pair]) -> Batch:
        """A long sentence is cut, as sentence-transformers cuts it."""
        sides = zip(("anchors", "positives"), zip(*pairs, strict=True), strict=True)
        cut = {"truncation": True, "max_length": self.max_tokens}
        return {side: self.tokenizer(list(texts), **cut)["input_ids"] for side, texts in sides}

    def copy_all_but_weights(self, folder: Path) -> None:
        copy_files(self.folder, SMALL_FILES + SENTENCE_FILES, folder)


class Trainer:
    """The C++ program, which answers each line of JSON with another."""

    def __init__(self, program: str) -> None:
        pipe = subprocess.PIPE
        self.process = subprocess.Popen([program], stdin=pipe, stdout=pipe, text=True)

    def load(self, model: Encoder, flags: argparse.Namespace) -> None:
        model.fetch_weights()
        settings = {key: getattr(flags, key) for key in ("precision", "lr", "seed", "threads")}
        self.ask("load", folder=str(model.folder), config=model.config, **settings)

    def ask(self, task: str, **details: Any) -> Any:
        assert self.process.stdin and self.process.stdout
        with contextlib.suppress(BrokenPipeError):
            print(json.dumps({"task": task} | details), file=self.process.stdin, flush=True)
        if not (line := self.process.stdout.readline()):
            raise Refused(f"the program ended with status {self.process.wait()}")
        if "error" in (answer := json.loads(line)):
            raise Refused(answer["error"])
        return answer

    def close(self) -> None:
        self.process.kill()
        self.process.communicate()


def split(pairs: list[Pair], flags: argparse.Namespace) -> tuple[list[Pair], list[Pair]]:
    """Holds out a tenth, but at most 1,024 pairs."""
    if len(pairs) < 4:
        raise Refused(f"{flags.data} has {len(pairs)} different pairs, and it takes at least 4")
    pairs = random.Random(flags.seed).sample(pairs, len(pairs))
    held_out = min(max(len(pairs) // 10, 2), 1024)
    return pairs[held_out:], pairs[:held_out]


def in_batches(pairs: list[Pair], size: int) -> list[list[Pair]]:
    """They are of nearly equal size, because a pair that is alone has no wrong answer to avoid."""
    count = min(-(-len(pairs) // size), len(pairs) // 2)
    return [pairs[i::count] for i in range(count)]


def epochs(pairs: list[Pair], flags: argparse.Namespace) -> Iterator[list[Pair]]:
    order = random.Random(flags.seed)
    while True:
        yield from in_batches(order.sample(pairs, len(pairs)), flags.batch_size)


def validate(when: str, trainer: Trainer, batches: list[Batch]) -> None:
    results = [trainer.ask("evaluate", **batch) for batch in batches]
    pairs = sum(each["pairs"] for each in results)
    loss = sum(each["loss"] * each["pairs"] for each in results) / pairs
    correct = sum(each["correct"] for each in results)
    say(f"{when}: held-out loss {loss:.4f}; {correct} of {pairs} sentences find their partner.")


def check_out(folder: Path | None) -> None:
    if folder and os.path.lexists(folder) and (not folder.is_dir() or any(folder.iterdir())):
        raise Refused(f"--out: {folder} exists; name a new or an empty folder")
    if folder and (file := next((each for each in folder.parents if each.is_file()), None)):
        raise Refused(f"--out: {file} is a file, so it cannot hold a folder")


def run(flags: argparse.Namespace, closing: contextlib.ExitStack) -> None:
    out = flags.out and Path(os.path.realpath(flags.out))
    check_out(out)
    training, held_out = split(read_pairs(flags.data, flags.columns), flags)
    say(f"{len(training)} pairs to train on and {len(held_out)} held out, such as:")
    say("\n".join(f"  {each[:200]!r}" for each in training[0]))
    model = Encoder(flags.model)
    # It is made now, so that a folder which cannot be written shows before the training.
    fresh = out and closing.enter_context(contextlib.closing(NewFolder(out)))
    trainer = closing.enter_context(contextlib.closing(Trainer(flags.program)))
    trainer.load(model, flags)

    validation = [model.batch_of(each) for each in in_batches(held_out, flags.batch_size)]
    validate("Before", trainer, validation)
    steps = 3 * len(in_batches(training, flags.batch_size)) if flags.steps is None else flags.steps
    times = []
    for step, pairs in enumerate(itertools.islice(epochs(training, flags), steps), 1):
        result = trainer.ask("train", **model.batch_of(pairs))
        times.append(result["ms"])
        if step % 10 == 0:
            say(f"Step {step} of {steps}: loss {result['loss']:.4f}")
    if times:
        validate("After", trainer, validation)
        say(f"A step in {flags.precision} took {statistics.median(times):.0f} ms.")

    if fresh:
        model.copy_all_but_weights(fresh.path)
        trainer.ask("export", folder=str(fresh.path))
        try:
            check_out(out)
            fresh.commit([])
        except (Refused, OSError) as fault:
            raise Refused(f"{fault}. The model is in {fresh.set_aside()}") from None
    say(f"The model is in {out}." if out else "Without --out, the model is not kept.")


def main(arguments: list[str]) -> None:
    quieten_libraries()
    try:
        with contextlib.ExitStack() as closing:
            run(parse_flags(arguments), closing)
    except (Refused, OSError) as fault:
        sys.exit(f"embed: {fault}")
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)


if __name__ == "__main__":
    sys.modules["torch"] = None  # type: ignore[assignment]  # or transformers would import it
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that it cleans up
    main(sys.argv[1:])
