"""What the command tells its user, and the types of its flags."""

import argparse
import contextlib
import math
import os
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn, TextIO


class Refused(Exception):
    """Bad input. The message names the cause."""


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise Refused(message)


def within(least: int, most: int) -> Callable[[str], int]:
    def integer(text: str) -> int:
        if not least <= int(text) <= most:
            raise argparse.ArgumentTypeError(f"must be from {least} to {most}")
        return int(text)

    return integer


def rate(text: str) -> float:
    if not (math.isfinite(float(text)) and float(text) >= 0):
        raise argparse.ArgumentTypeError("must be finite and at least 0")
    return float(text)


def output(text: str) -> Path:
    if not text:
        raise argparse.ArgumentTypeError("the path is empty")
    return Path(text).absolute()


def show(text: str, stream: TextIO | None) -> None:
    """A run must get to save, whatever the terminal can show, and even if it or a pipe has gone."""
    if stream is None:
        return
    encoding = stream.encoding or "utf-8"
    try:
        stream.write(text.encode(encoding, "replace").decode(encoding))
        stream.flush()
    except OSError:
        # Or else Python's own last flush would fail, and change the exit status.
        with contextlib.suppress(OSError), open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), stream.fileno())


def say(line: str) -> None:
    show(line + "\n", sys.stdout)


def printable(text: str) -> str:
    """A model or a data set may hold anything, escape codes too."""
    return re.sub(r"[\0-\x08\x0b-\x1f\x7f-\x9f]", "?", text)


def say_quoted(title: str, text: str) -> None:
    say("\n  | ".join([title, *printable(text).split("\n")]))


def shortened(text: str, most: int = 400) -> str:
    return text if len(text) <= most else f"{text[: most // 2]} (...) {text[-most // 2 :]}"


def one_line(fault: object) -> str:
    return " ".join(str(fault).split())
