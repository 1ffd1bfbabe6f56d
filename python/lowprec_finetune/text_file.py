"""Reads a file of text a line at a time, however it is compressed and encoded."""

import codecs
import io
import itertools
import json
import re
from collections.abc import Iterator
from pathlib import Path

from xopen import xopen

from lowprec_finetune.terminal import Refused

MAX_SIZE = 4 << 30  # characters in a file
MAX_LINE = 16 << 20  # characters in a record; a longer line comes in pieces
HEAD = 100_000  # characters that tell the format
CONVERT = "convert it to text, JSON Lines, CSV or Parquet"
SIGNATURES = [
    (rb".{257}ustar(  )?\0", "a tar archive; unpack it"),
    (rb"PK\x03\x04", f"a zip archive, or a spreadsheet or document; unpack it, or {CONVERT}"),
    (rb"PAR1[\0-\x1f]", "a Parquet file, which cannot be read compressed, piped or as text"),
    (rb"%PDF-\d|\{\\rtf1", f"a PDF or RTF document; {CONVERT}"),
    (rb"version https://git-lfs", "a pointer of Git LFS; fetch the file with git lfs pull"),
]
MARKS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)
UNDECODED = re.compile("[\udc80-\udcff]")


def check_size(path: Path, size: int) -> None:
    if size > MAX_SIZE:
        raise Refused(f"{path} is over the limit of {MAX_SIZE >> 30} GiB")


def refuse_nul(path: Path) -> Refused:
    return Refused(
        f"{path} has NUL bytes, so it is binary, or UTF-16 without a byte order mark; "
        "save it as UTF-8"
    )


def encoding_of(path: Path, start: bytes) -> str:
    for signature, kind in SIGNATURES:
        if re.match(signature, start, re.DOTALL):
            raise Refused(f"{path} is {kind}")
    if b"\0" in start and not start.startswith(MARKS):
        raise refuse_nul(path)
    return json.detect_encoding(start)


def checked_lines(path: Path, text: io.TextIOWrapper) -> Iterator[str]:
    size, number = 0, 1
    while line := text.readline(MAX_LINE):
        if "\0" in line:
            raise refuse_nul(path)
        if not line.isascii() and UNDECODED.search(line):
            raise Refused(f"{path}, line {number}: this is not text in UTF-8; save it so")
        size, number = size + len(line), number + line.endswith("\n")
        check_size(path, size)
        yield line.lstrip("\ufeff")  # Files that were joined each bring a byte order mark.


def lines_of(path: Path) -> Iterator[str]:
    """Each ends in "\\n", however the file ends its lines."""
    try:
        check_size(path, path.stat().st_size)
        with (
            io.BufferedReader(xopen(path, "rb", threads=0)) as file,
            io.TextIOWrapper(file, encoding_of(path, file.peek()), "surrogateescape") as text,
        ):
            yield from checked_lines(path, text)
    except Refused:
        raise
    except Exception as fault:  # each decompressor has its own
        raise Refused(f"{path} cannot be read: {getattr(fault, 'strerror', 0) or fault}") from None


class TextFile:
    """`head` is its start after any white space, and `lines` can be read once."""

    def __init__(self, path: Path) -> None:
        self.path = path
        rest, first, size = lines_of(path), [], 0
        for line in rest:
            first.append(line)
            if (size := size + len(line)) > HEAD:
                break
        self.head = "".join(first).lstrip()[:HEAD]
        self.is_all_in_head = size <= HEAD
        if not self.head:
            raise Refused(f"{path} is empty" if self.is_all_in_head else f"{path} starts blank")
        self.lines = itertools.chain(first, rest)

    def has_ending(self, endings: str) -> bool:
        pattern = rf"\.({endings})(\.(gz|bz2|xz|zst))?$"
        return bool(re.search(pattern, self.path.name, re.IGNORECASE))
