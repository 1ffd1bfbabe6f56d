"""The policies that the flags choose. scripts/demo runs this file to learn which to compile."""

import argparse
import sys
from pathlib import Path
from typing import NamedTuple

from lowprec_finetune.terminal import Parser, Refused, within

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


class Policy(NamedTuple):
    """The arguments of typed_learner.hpp's `policy`."""

    storage: str
    matmul: str
    update: str
    state: str


PRESETS = {
    "fp32": Policy("float", "as_stored", "direct_update", "float"),
    "mixed_fp16": Policy("half", "as_stored", "master_copy", "float"),
    "mixed_bf16": Policy("bfloat16", "as_stored", "master_copy", "float"),
    "pure_bf16": Policy("bfloat16", "as_stored", "stochastic_update", "bfloat16"),
    "fast_bf16": Policy("bfloat16", "block_int16", "master_copy", "float"),
    "mixed_int8": Policy("bfloat16", "block_int8", "master_copy", "float"),
    "mixed_fp8": Policy("bfloat16", "fp8_delayed", "master_copy", "float"),
    "lean": Policy("bfloat16", "as_stored", "stochastic_update", "block8"),
}
FP8_RECIPES = ["fp8_delayed", "fp8_current", "mxfp8", "blockwise_fp8", "nvfp4"]
MEMBERS = {
    "matmul": ["as_stored", "block_int16", "block_int8", *FP8_RECIPES],
    "update": ["master_copy", "split_master", "kahan", "stochastic_update", "direct_update"],
    "state": ["float", "bfloat16", "block8"],
}
MEANINGS = {
    "matmul": "the arithmetic of the matrix products",
    "update": "how a small update survives in a 16-bit weight",
    "state": "the type of the optimizer's moments",
}


def presets(text: str) -> list[str]:
    if not set(text.split(",")) <= set(PRESETS):
        raise argparse.ArgumentTypeError(f"{text} is not among {', '.join(PRESETS)}")
    return text.split(",")


def add_policy_flags(parser: Parser) -> None:
    """And the others that decide what is compiled."""
    add = parser.add_argument
    add("--model", help=f"a name on the hub, or a folder (default: {DEFAULT_MODEL})")
    add("--adapter", metavar="DIR", help="go on from this saved adapter, or try it")
    add("--lora", type=within(1, 4096), default=0, metavar="RANK", help="train only adapters")
    add("--base", choices=["bf16", "int8", "nvfp4"], help="the frozen weights (default: bf16)")
    add("--precision", type=presets, default=["mixed_int8"], help=", ".join(PRESETS))
    for member, choices in MEMBERS.items():
        add(f"--{member}", choices=choices, help=f"{MEANINGS[member]} (default: the precision's)")


def overrides(flags: argparse.Namespace) -> dict[str, str]:
    return {member: choice for member in MEMBERS if (choice := getattr(flags, member))}


def policy_of(flags: argparse.Namespace, preset: str) -> Policy:
    policy = PRESETS[preset]._replace(**overrides(flags))
    if policy.storage == "half" and policy.update == "split_master":
        raise Refused(f"--update split_master needs bfloat16 weights, and {preset} has half")
    # The library gives float weights their updates directly, whatever the policy says.
    return policy._replace(update="direct_update") if policy.storage == "float" else policy


def choose_model(flags: argparse.Namespace) -> None:
    """--model may name an adapter's folder, as it may in transformers."""
    if flags.model and not flags.adapter:
        folder = Path(flags.model)
        if (folder / "adapter_config.json").exists() and not (folder / "config.json").exists():
            flags.adapter, flags.model = flags.model, None
    if flags.base and not (flags.lora or flags.adapter):
        raise Refused("--base needs --lora")
    flags.base = flags.base or ("bf16" if flags.lora or flags.adapter else "none")


def main() -> None:
    parser = Parser(add_help=False, allow_abbrev=False)
    add_policy_flags(parser)
    try:
        flags, _ = parser.parse_known_args()
        choose_model(flags)
        names = {"-".join([*policy_of(flags, each), flags.base]) for each in flags.precision}
        print(";".join(sorted(names)))
    except Refused as fault:
        sys.exit(f"finetune: {fault}")


if __name__ == "__main__":
    main()
