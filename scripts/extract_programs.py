"""Writes the whole programs that the manual shows to a folder, and one that runs them all."""

import argparse
import re
from pathlib import Path

from check_docs import PAGES, snippets


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    folder.mkdir(exist_ok=True)
    programs = {
        f"{page.stem.replace('-', '_')}_{number}": code
        for page in PAGES
        for number, code in enumerate(snippets(page), 1)
        if "int main(" in code
    }
    # Joined, they compile their kernels once. Each gets a namespace, so the headers go first.
    lines = sorted(set(re.findall(r"#include <.*>", "".join(programs.values()))))
    for name, code in programs.items():
        (folder / f"{name}.cpp").write_text(code, "utf-8")
        lines += [f"namespace {name} {{", f'#include "{name}.cpp"', "}"]
    lines += ["#include <cstdio>", "int main() {", "int failures = 0;"]
    lines += [
        f'if ({name}::main() != 0) ++failures, std::puts("{name} failed");' for name in programs
    ]
    (folder / "all.cpp").write_text("\n".join([*lines, "return failures;", "}", ""]), "utf-8")


if __name__ == "__main__":
    main()
