"""Runs clang-tidy on every C++ file of some builds.

Most of its time goes into the headers, for each file anew. So the files are joined into a few.
"""

import argparse
import itertools
import json
import os
import re
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
# The first pattern that a file's command matches names its group.
GROUPS = {
    "python": r"/python/native\b",
    "libtorch": r"libtorch_(tests|example|bench)\.dir",
    "nvidia": r"(nvidia_tests|thrust_on_cpu)\.dir",
    "model_programs": r"model_(bench|examples|finetune|own_cuda_loop)\.dir",
    "model_tests": r"-DTEST_ON_GPU",
    "programs": r" -o (examples|bench)/|all_examples|finetune|resnet18|ranks_test|resave",
    "tests": r"",
}
# Another project's sources, which a build of ours compiles.
FOREIGN = "nanobind-static.dir"
# These would reach files that they are not meant for.
OWN_FLAGS = ("-DMODEL_BEFORE_AMPERE", f"-I{ROOT}/single_include")


def flags_of(command: str) -> list[str]:
    words = shlex.split(command.replace("-isystem ", "-isystem"))
    kept = [word for word in words if re.match(r"-(I|isystem|D|W|std=|fopenmp)", word)]
    return [word for word in kept if word not in OWN_FLAGS]


def tidy(name: str, entries: list[dict[str, str]], build: Path) -> str:
    """Returns what clang-tidy finds."""
    # The one that defines macros must come last, and doctest's implementation first.
    files = sorted(
        {entry["file"] for entry in entries},
        key=lambda file: ("flags/macros" in file, not file.endswith("tests/main.cpp"), file),
    )
    mains = [f"main_{number}" for number in range(len(files))]
    joined = build / f"tidy_{name}.cpp"
    joined.write_text(
        "".join(
            f'#define main {main}\n#include "{file}"\n#undef main\n'
            for main, file in zip(mains, files, strict=True)
        )
    )
    config = joined.with_suffix(".yaml")
    config.write_text(
        (ROOT / ".clang-tidy").read_text()
        + "  - {key: bugprone-exception-escape.FunctionsThatShouldNotThrow, "
        + f"value: '{','.join(mains)}'}}\n"
    )
    flags = dict.fromkeys(flag for entry in entries for flag in flags_of(entry["command"]))
    command = ["clang-tidy-14", "--quiet", f"--config-file={config}", str(joined), "--", *flags]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    return done.stdout + done.stderr if done.returncode != 0 else ""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("builds", type=Path, nargs="+", help="folders with compile_commands.json")
    parser.add_argument("--only", choices=GROUPS, help="one group of files")
    args = parser.parse_args()
    build = args.builds[0]
    databases = [json.loads((each / "compile_commands.json").read_text()) for each in args.builds]
    groups: dict[str, list[dict[str, str]]] = {}
    seen = set()
    for entry in itertools.chain(*databases):
        if FOREIGN in entry["command"]:
            continue
        if entry["file"].endswith((".cpp", ".cxx")) and entry["file"] not in seen:
            seen.add(entry["file"])
            name = next(name for name in GROUPS if re.search(GROUPS[name], entry["command"]))
            if args.only in (None, name):
                groups.setdefault(name, []).append(entry)
    largest_first = sorted(groups, key=lambda name: -len(groups[name]))
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        findings = pool.map(lambda name: tidy(name, groups[name], build), largest_first)
    sys.exit("".join(findings) or None)


if __name__ == "__main__":
    main()
