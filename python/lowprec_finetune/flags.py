"""The command line of `lowprec finetune`."""

import argparse
import os
from pathlib import Path

from lowprec_finetune.data import MIN_CONTEXT
from lowprec_finetune.policies import add_policy_flags, choose_model, policy_of
from lowprec_finetune.records import KEYS
from lowprec_finetune.terminal import Parser, Refused, output, rate, within
from lowprec_finetune.text_file import UNDECODED

STEPS = within(0, 2**31)


def column(text: str) -> tuple[str, str]:
    ours, _, theirs = text.partition("=")
    if ours not in KEYS or not theirs:
        raise argparse.ArgumentTypeError(f"must be KEY=NAME, where KEY is one of {', '.join(KEYS)}")
    return theirs, ours


def blocks(text: str) -> list[int]:
    """Such as 0,20-29."""
    chosen: set[int] = set()
    for part in text.split(","):
        first, _, last = part.partition("-")
        low = within(0, 2**16)(first)
        chosen.update(range(low, within(low, 2**16)(last or first) + 1))
    return sorted(chosen)


def add_data_flags(parser: Parser) -> None:
    add = parser.add_argument_group("data").add_argument
    for flag, meaning in [
        ("--data", "text, JSON Lines, JSON, CSV, TSV or Parquet"),
        ("--validation", "the same (default: some of the data is held out)"),
    ]:
        add(flag, type=Path, nargs="+", action="extend", default=[], metavar="FILE", help=meaning)
    add("--split", choices=["random", "end"], help="which part is held out (default: random)")
    add(
        "--column",
        type=column,
        action="append",
        default=[],
        metavar="KEY=NAME",
        help="such as instruction=question",
    )
    add(
        "--ignore-key",
        action="append",
        default=[],
        metavar="KEY",
        help="read the records without it",
    )
    add("--plain-text", action="store_true", help="take the data and the prompts as they are")
    add(
        "--context",
        type=within(MIN_CONTEXT, 2**24),
        help="tokens in a sequence (default: 256, or the longest record)",
    )


def add_training_flags(parser: Parser) -> None:
    group = parser.add_argument_group("training")
    length, add = group.add_mutually_exclusive_group().add_argument, group.add_argument
    length("--epochs", type=rate, help="passes over the data (default: 1)")
    length("--steps", type=STEPS, help="in place of --epochs; 0 only validates")
    add("--batch-size", type=within(1, 2**20), default=4, help="sequences at once (default: 4)")
    add(
        "--gradient-accumulation",
        type=within(1, 2**10),
        default=1,
        metavar="N",
        help="batches in a step (default: 1)",
    )
    add("--lr", type=rate, help="the peak learning rate (default: 0.0001, and 0.002 for --lora 8)")
    add("--schedule", choices=["linear", "cosine", "constant"], help="its decay (default: linear)")
    add("--warmup", type=STEPS, metavar="STEPS", help="default: a tenth of the run, up to 100")
    add("--validate-every", type=STEPS, metavar="STEPS", help="0 validates only before and after")
    add("--optimizer", choices=["adamw", "muon"], default="adamw", help="for the blocks' matrices")
    add(
        "--seed",
        type=within(0, 2**63 - 1),
        help="fixes the split, the order and all noise (default: 0)",
    )
    add(
        "--keep-as-stored",
        action="append",
        default=[],
        metavar="LAYER",
        help="multiply it in 16 bits",
    )


def add_adapter_flags(parser: Parser) -> None:
    add = parser.add_argument_group("adapters, under --lora or --adapter").add_argument
    add("--lora-alpha", type=rate, help="they count this much over their rank (default: the rank)")
    add(
        "--lora-layers",
        type=lambda text: text.split(","),
        metavar="NAMES",
        help="such as q_proj,v_proj (default: all)",
    )
    add("--lora-blocks", type=blocks, metavar="NUMBERS", help="such as 0,20-29 (default: all)")
    add(
        "--train-tokens",
        nargs="*",
        metavar="TOKEN",
        help="also their embeddings; alone, of the data's special tokens",
    )
    add("--merge", action="store_true", help="write a whole model, with the adapters merged")


def add_output_flags(parser: Parser) -> None:
    add = parser.add_argument_group("results").add_argument
    add("--out", type=output, metavar="DIR", help="a folder for the model, or for its adapter")
    add(
        "--keep",
        choices=["best", "last"],
        default="best",
        help="the weights for --out (default: best)",
    )
    add("--save", type=output, metavar="FILE", help="keep a checkpoint in this file")
    add(
        "--save-every",
        type=rate,
        default=5,
        metavar="MINUTES",
        help="between checkpoints (default: 5; 0 for never)",
    )
    add("--load", type=Path, metavar="FILE", help="go on from a checkpoint")
    add(
        "--prompt",
        action="append",
        default=[],
        metavar="TEXT",
        help="sample from this; without --data, only that",
    )
    add(
        "--sample",
        type=within(0, 4096),
        metavar="TOKENS",
        help="to write (default: 48, or 256 without --data)",
    )
    add("--json", type=output, metavar="FILE", help="also write the results to this file")
    add(
        "--report",
        type=output,
        metavar="FILE",
        help="watch the run, and write a page of HTML on it",
    )


def add_machine_flags(parser: Parser) -> None:
    add = parser.add_argument_group("the machine").add_argument
    add("--device", choices=["cpu", "gpu"], default="cpu")
    add("--threads", type=within(1, 1024), default=0, help="default: all cores")
    add("--ranks", type=within(1, 1024), default=1, help="processes that share each batch")
    add("--memory-budget", type=within(1, 2**40), metavar="MB", help="default: what is free")
    add("--recompute", action="store_true", help="keep only each block's input")
    add("--profile", action="store_true", help="print where the time of a step goes")
    add("--simulate", action="store_true", help="the same, as if each of --threads had a core")


def refuse_given(flags: argparse.Namespace, names: list[str], cause: str) -> None:
    for name in names:
        value = getattr(flags, name)
        if value is not None and value is not False:
            raise Refused(f"--{name.replace('_', '-')} {cause}")


def check(flags: argparse.Namespace) -> None:
    if not flags.data:
        if not flags.prompt:
            raise Refused("give --data to train a model, or --prompt to try one")
        refuse_given(flags, ["out", "save", "load", "json", "report"], "needs --data")
    choice_of_layers = ["lora_layers", "lora_blocks", "train_tokens"]
    if flags.adapter:
        refuse_given(flags, choice_of_layers, "cannot change an adapter that was saved")
    elif not flags.lora:
        refuse_given(flags, ["lora_alpha", "merge", *choice_of_layers], "needs --lora")
    if (flags.epochs or 0) > 10**6:
        raise Refused("--epochs must be at most a million")
    if any(map(UNDECODED.search, flags.prompt)):
        raise Refused("--prompt is not text in the terminal's encoding")
    if flags.merge and not flags.out:
        raise Refused("--merge needs --out")
    if len(flags.precision) > 1 and (flags.out or flags.save or flags.load or flags.report):
        raise Refused("--out, --save, --load and --report hold one run, so choose one --precision")
    if flags.profile and flags.device != "cpu":
        raise Refused("--profile and --simulate time a CPU; on a GPU, use Nsight Systems")
    if flags.batch_size < flags.ranks:
        raise Refused("--batch-size must be at least --ranks")
    if flags.out and flags.out.suffix == ".safetensors":
        raise Refused("--out is a folder; --save writes a file")


def parse_flags(arguments: list[str]) -> argparse.Namespace:
    summary = "Fine-tunes GPT-2, Llama, SmolLM2, Qwen2, Qwen3 or Gemma 3 on your text or chats."
    usage = "%(prog)s --data FILE... --out DIR [FLAGS]\n       %(prog)s --model DIR --prompt TEXT"
    parser = Parser("lowprec finetune", usage, summary, allow_abbrev=False)
    add_policy_flags(parser)
    for add_flags in (
        add_data_flags,
        add_training_flags,
        add_adapter_flags,
        add_output_flags,
        add_machine_flags,
    ):
        add_flags(parser)
    flags = parser.parse_args(arguments)

    choose_model(flags)
    flags.is_adapter = bool((flags.lora or flags.adapter) and not flags.merge)
    flags.policies = {each: policy_of(flags, each) for each in flags.precision}
    flags.samples_in_step = flags.batch_size * flags.gradient_accumulation
    flags.profile |= flags.simulate
    if flags.sample is None:
        flags.sample = 48 if flags.data else 256
    # The folder that is checked must be the one that is written, also for "missing/../folder".
    flags.out = flags.out and Path(os.path.realpath(flags.out))
    check(flags)
    return flags
