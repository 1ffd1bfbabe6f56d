"""Checks the manual: its links, its snippets, and that the reference has every public name."""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
DECLARATION = re.compile(
    r"(?:struct|class|enum class|concept|using) (\w+)(?![\w<:])"
    r"|(?!template|requires)\w[^(=]*? (\w+)\("
)


def snippets(page: Path) -> list[str]:
    return re.findall(r"^```cpp\n(.*?)^```", page.read_text("utf-8"), re.DOTALL | re.MULTILINE)


def statements(code: str) -> list[str]:
    lines = (re.sub(r"//.*|\s", "", line) for line in code.splitlines())
    return [line for line in lines if line]


def untested_snippets() -> Iterator[str]:
    """A whole program is run as it stands. Anything else is lines of a program that tests run."""
    sources = [
        statements(path.read_text("utf-8"))
        for folder in ("examples", "tests")
        for path in (ROOT / folder).rglob("*.[ch][pu]*")
    ]
    for page in PAGES:
        for snippet in snippets(page):
            lines = statements(snippet)
            if "int main(" not in snippet and not any(
                set(lines) <= set(source) for source in sources
            ):
                yield f"{page.name}: no file in examples/ or tests/ has the lines of\n{snippet}"


def broken_links() -> Iterator[str]:
    for page in PAGES:
        prose = re.sub(r"```.*?```", "", page.read_text("utf-8"), flags=re.DOTALL)
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                yield f"{page.name}: nothing is at {path}#{anchor}"


def anchors(page: Path) -> set[str]:
    headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def public_names(header: Path) -> Iterator[str]:
    """Relies on the formatting: what a namespace declares starts in the first column."""
    namespaces: list[str] = []
    for line in header.read_text("utf-8").splitlines():
        if opened := re.match(r"(?:inline )?namespace ([\w:]*) ?\{$", line):
            namespaces.append(opened[1])
        elif re.match(r"\}  // (inline )?namespace", line):
            namespaces.pop()
        elif re.fullmatch(r"lowprec(?!.*detail).*", "::".join(namespaces)) and (
            found := DECLARATION.match(line)
        ):
            yield found[1] or found[2]


def missing_names() -> Iterator[str]:
    reference = (ROOT / "docs/reference.md").read_text("utf-8")
    listed = set(re.findall(r"\w+", " ".join(re.findall(r"`[^`]*`", reference))))
    for header in sorted((ROOT / "include").rglob("*.[ch][pu]*")):
        if names := set(public_names(header)) - listed:
            yield f"reference.md lacks these names of {header.name}: {' '.join(sorted(names))}"


if __name__ == "__main__":
    sys.exit("\n".join([*untested_snippets(), *broken_links(), *missing_names()]) or None)
