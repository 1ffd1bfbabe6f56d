"""Folders for work in progress. A run locks its own, so that the next can remove a killed one's."""

import contextlib
import fcntl
import glob
import os
import secrets
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path


def lock(folder: Path) -> int:
    descriptor = os.open(folder, os.O_RDONLY)
    with contextlib.suppress(OSError):
        fcntl.flock(descriptor, fcntl.LOCK_EX)
    return descriptor


def remove_abandoned(parent: Path, prefix: str) -> None:
    for each in parent.glob(glob.escape(prefix) + "[0-9a-f]" * 16):
        with contextlib.suppress(OSError), contextlib.ExitStack() as closing:
            descriptor = os.open(each, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
            closing.callback(os.close, descriptor)
            fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
            shutil.rmtree(each)


@contextlib.contextmanager
def scratch_folder(parent: Path | None = None) -> Iterator[Path]:
    """By default in the temporary folder."""
    prefix = ".lowprec-finetune-" if parent else "lowprec-finetune-"
    folder = Path(parent or tempfile.gettempdir(), prefix + secrets.token_hex(8))
    folder.mkdir(0o700)
    descriptor = lock(folder)
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)
        os.close(descriptor)
        remove_abandoned(folder.parent, prefix)
