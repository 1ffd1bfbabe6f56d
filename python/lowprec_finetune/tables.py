"""Finds a table's separator and its header, and reads its rows as records."""

import contextlib
import csv
import itertools
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

from lowprec_finetune.json_records import Records, without_repeats
from lowprec_finetune.terminal import Refused, say
from lowprec_finetune.text_file import MAX_LINE, TextFile

SEPARATORS = "\t,;|"
RARE_SEPARATORS = "^~\x1f\N{FULLWIDTH COMMA}"
COLUMN_NAME = re.compile(r"(\S+ ){0,2}\S*(?<![.!?])")
MARKDOWN_RULE = re.compile(r"\s*(:?-{3,}:?)?\s*")
TITLE_LINES = 30  # the most that are looked through for the start of the records
IF_TEXT = "If it is a plain text, give --plain-text"


def cells_of(header: list[str], row: list[str]) -> dict[str, Any]:
    if len(row) != len(header):
        raise Refused(f"it has {len(row)} columns, but the header has {len(header)}")
    # The first column needs no name, since pandas puts its index there.
    if any(cell.strip() and not name for name, cell in zip(header[1:], row[1:], strict=True)):
        raise Refused("it has a cell in a column without a name")
    if any(re.match(r"""\[\s*\{\s*["'](role|content|from)["']\s*:""", cell) for cell in row):
        raise Refused(
            "it has a list of messages in a cell; convert the table to JSON Lines or Parquet"
        )
    return without_repeats([pair for pair in zip(header, row, strict=True) if pair[1]])


def table_records(file: TextFile, separator: str, keys: str) -> Records:
    """`keys` is a pattern for the names that make a row the header."""
    csv.field_size_limit(MAX_LINE)
    top = file.head.split("\n")[:TITLE_LINES]
    first = max(top, key=lambda each: known_names(each, separator, keys))
    names_in_header = known_names(first, separator, keys)
    header: list[str] = []
    line, titles = 1, itertools.count()
    try:
        for row, last_line in rows_in(file, separator, first):
            names = [each.strip().lower() for each in row]
            is_rule = separator == "|" and all(map(MARKDOWN_RULE.fullmatch, row))
            if not any(names) or is_rule or names == header:  # joined files repeat their header
                pass
            elif header:
                yield f"line {line}", cells_of(header, row)
            elif any(re.fullmatch(keys, each) for each in names) and (
                names_in_header < 2 or sum(map(bool, names)) > 1
            ):
                header = names
                if next(titles):
                    say(f"{file.path}: line {line} is the header, and the title above is skipped.")
            elif names_in_header and sum(map(bool, names)) == 1:
                next(titles)
            else:
                raise Refused(
                    f"it must be the header, such as prompt{separator}completion. "
                    "Map other names with --column"
                )
            line = last_line + 1
    except (Refused, csv.Error) as fault:
        if str(fault).startswith(str(file.path)):
            raise
        raise Refused(f"{file.path}, line {line}: {fault}. {IF_TEXT}") from None


def rows_in(file: TextFile, separator: str, header: str) -> Iterator[tuple[list[str], int]]:
    """Each with the number of its last line."""
    # Spaces that pad the header's names pad the cells too.
    padding = " " * (" " + separator in header)
    dialect: dict[str, Any] = {
        "delimiter": separator,
        "skipinitialspace": separator + " " in header,
        "strict": True,
    }
    tabs = {each.count("\t") for each in file.head.split("\n")[:-1] if each.strip()}
    if separator == "\t" and len(tabs) == 1 and tabs != {0}:
        # Many such files quote nothing, and then a cell may start with a quotation mark.
        for number, line in enumerate(whole_lines(file), 1):
            row = line.rstrip("\n").split("\t")
            with contextlib.suppress(csv.Error):
                row = next(csv.reader([line], **dialect))
            yield [each.rstrip(padding) for each in row], number
    else:
        rows = csv.reader(whole_lines(file), **dialect)
        yield from (([each.rstrip(padding) for each in row], rows.line_num) for row in rows)


def whole_lines(file: TextFile) -> Iterator[str]:
    for line in file.lines:
        if len(line) == MAX_LINE:
            raise Refused(f"it is over the limit of {MAX_LINE >> 20} MiB")
        yield line


def rows_of(lines: list[str], separator: str) -> list[list[str]]:
    """As many as can be read."""
    rows: list[list[str]] = []
    with contextlib.suppress(csv.Error):
        rows.extend(csv.reader(lines, delimiter=separator))
    return rows


def known_names(line: str, separator: str, keys: str) -> int:
    cells = (each.strip(" \"'#").lower() for each in line.split(separator))
    return sum(bool(re.fullmatch(keys, each)) for each in cells)


def starts_with_header(lines: list[str], separator: str, keys: str, is_first: bool) -> bool:
    cells = [each.strip() for each in lines[0].split(separator)]
    known = known_names(lines[0], separator, keys)
    if known < 2 or 4 * known < len(cells):
        return False
    if is_first and all(map(COLUMN_NAME.fullmatch, cells)):
        return True
    # A text may list such words in a sentence, or quote a small table.
    rows = rows_of(lines[1:], separator)
    return 2 * sum(len(row) == len(cells) for row in rows) > len(rows)


def has_columns(lines: list[str], separator: str) -> bool:
    """Nearly all rows are equally wide, and lack the space that prose has after a comma."""
    rows = rows_of(lines, separator)
    filled = (row for row in rows if sum(bool(each.strip()) for each in row) > 1)
    widths = Counter(len(row) for row in filled if not row[1].startswith(" "))
    return max(widths.values(), default=0) >= max(3, 0.9 * len(rows))


def separator_of(file: TextFile, lines: list[str], keys: str) -> str | None:
    """A table shows in its header, which may follow a title, or in its name, or in its columns."""
    for i in range(min(len(lines), TITLE_LINES)):
        for separator in SEPARATORS + RARE_SEPARATORS:
            if starts_with_header(lines[i:], separator, keys, is_first=i == 0):
                return separator
    if file.has_ending("csv|tsv"):
        usual = "\t" if file.has_ending("tsv") else ","
        return max(usual + SEPARATORS, key=lines[0].count)
    if len(lines) > 1 and all("\t" in each.strip() for each in lines):
        return "\t"
    return next((each for each in SEPARATORS if has_columns(lines, each)), None)
