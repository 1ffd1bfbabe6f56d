"""Checks that each folder of headers includes only those that docs/architecture.md allows."""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

HEADERS = Path(__file__).resolve().parent.parent / "include" / "lowprec"
BELOW_BACK_ENDS = ["core", "number", "ops"]
MAY_INCLUDE = {
    "core": [],
    "number": ["core"],
    "ops": ["core", "number"],
    "cpu": BELOW_BACK_ENDS,
    "cuda": BELOW_BACK_ENDS,
    "train": BELOW_BACK_ENDS,
    "nn": [*BELOW_BACK_ENDS, "train"],
    "compiled": [*BELOW_BACK_ENDS, "cpu", "train", "nn"],
    "interop": [*BELOW_BACK_ENDS, "cpu", "cuda", "train", "nn"],
}


def faults() -> Iterator[str]:
    for header in sorted(HEADERS.glob("*/**/*.*")):
        folder = header.relative_to(HEADERS).parts[0]
        for included in re.findall(r'#include ["<]lowprec/(.+)[">]', header.read_text("utf-8")):
            if included.split("/")[0] not in [folder, *MAY_INCLUDE[folder]]:
                yield f"{header.relative_to(HEADERS)} must not include {included}"


if __name__ == "__main__":
    sys.exit("\n".join(faults()) or None)
