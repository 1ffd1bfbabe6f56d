"""Tells the format of a data file, and opens its records."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from lowprec_finetune.json_records import Records, json_records
from lowprec_finetune.tables import IF_TEXT, TITLE_LINES, separator_of, table_records
from lowprec_finetune.terminal import Refused, one_line
from lowprec_finetune.text_file import CONVERT, TextFile, check_size

USUAL_KEYS = (
    "prompt|completion|text|messages|conversations|instruction|input|output|question|answer"
    "|response|query|user|assistant|system|context|label|id"
)


def is_parquet(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return bool(re.match(rb"PAR1[\0-\x1f]", file.read(5)))


def as_in_json(value: Any) -> Any:
    """Parquet gives each struct the fields of all others, as nulls."""
    if isinstance(value, dict):
        return {key: as_in_json(each) for key, each in value.items() if each is not None}
    if isinstance(value, list | tuple):
        return [as_in_json(each) for each in value]
    if isinstance(value, bytes):
        return value.decode(errors="surrogateescape")  # which is refused if it is to be learnt
    return value if isinstance(value, str | int | float | None) else str(value)


def parquet_records(path: Path) -> Records:
    import pyarrow.parquet  # which no other format needs

    try:
        with pyarrow.parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
            groups = map(file.metadata.row_group, range(file.num_row_groups))
            check_size(path, sum(each.total_byte_size for each in groups))
            # Python's own types cannot hold every time.
            is_time = pyarrow.types.is_temporal
            types = [
                each.with_type(pyarrow.string()) if is_time(each.type) else each
                for each in file.schema_arrow
            ]
            batches = (each.cast(pyarrow.schema(types)) for each in file.iter_batches(64))
            rows = (row for batch in batches for row in batch.to_pylist())
            for number, row in enumerate(rows, 1):
                yield f"row {number}", as_in_json(row)
    except (pyarrow.ArrowException, OSError, ValueError) as fault:
        raise Refused(f"{path} cannot be read as Parquet: {one_line(fault)}") from None


def looks_like_json(file: TextFile, lines: list[str]) -> bool:
    """Also under a title, in a fence of Markdown, or quoted once more."""
    text = file.head
    objects = sum(bool(re.match(r'\s*\{\s*".*\}', each)) for each in lines)
    if re.match(r'[\s\[]*\{\s*"[^"\n]*"\s*:|\s*"\[?\{\\"', text) or 2 * objects > len(lines):
        return True
    if file.is_all_in_head and not text.rstrip().rstrip("`;, \n").endswith(("}", "]")):
        return False
    title_and_record = rf'([^\n]*\n){{0,3}}(\w+ = )?[\s\[]*\{{\s*"({USUAL_KEYS})"\s*:'
    start = "\n".join(lines[:TITLE_LINES])
    return bool(re.match(rf'(\[\s*)+"|{title_and_record}', start, re.IGNORECASE))


def other_notation(file: TextFile) -> str | None:
    key, quote = (
        f"({USUAL_KEYS})",
        "['\N{LEFT DOUBLE QUOTATION MARK}\N{RIGHT DOUBLE QUOTATION MARK}]?",
    )
    for name, pattern in [
        ("YAML", rf"(---\n)?- {key}:.*\n  +[\w-]"),
        ("Python's notation, or JSON with other quotes", rf"[\s\[]*\{{\s*{quote}{key}{quote}:"),
        ("XML", rf"<\?xml(?s:.){{0,1000}}<{key}>"),
    ]:
        if re.match(pattern, file.head, re.IGNORECASE):
            return name
    return "YAML" if file.has_ending("ya?ml") else None


def open_data(
    path: Path, is_plain_text: bool = False, columns: Iterable[str] = ()
) -> tuple[str, Records] | TextFile:
    """Returns the format with the records, or else a plain text. `columns` are more names that a
    header may have."""
    if is_parquet(path) and not is_plain_text:
        return "Parquet", parquet_records(path)
    file = TextFile(path)
    if is_plain_text:
        return file
    lines = [each for each in file.head.split("\n") if each.strip()]
    if file.has_ending("jsonl?|ndjson"):
        return "JSON", json_records(file)
    if looks_like_json(file, lines):
        return "JSON", json_records(file, f". {IF_TEXT}")
    if notation := other_notation(file):
        raise Refused(f"{path} is {notation}; {CONVERT}, or give --plain-text")
    keys = "|".join([USUAL_KEYS, *(re.escape(each.lower()) for each in columns)])
    if separator := separator_of(file, lines, keys):
        return "TSV" if separator == "\t" else "CSV", table_records(file, separator, keys)
    return file
