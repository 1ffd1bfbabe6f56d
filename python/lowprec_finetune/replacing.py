"""Replaces a file, or a model's files in a folder, all at once or not at all."""

import contextlib
import ctypes
import os
import secrets
import shutil
from pathlib import Path

from lowprec_finetune.model_folder import MANIFEST, all_files_in
from lowprec_finetune.outputs import is_stream
from lowprec_finetune.scratch import lock, remove_abandoned


def flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def replace_file(path: Path, content: bytes) -> None:
    if is_stream(path):
        with path.open("ab") as stream:
            stream.write(content)
        return
    path = path.resolve()
    fresh = path.with_name(f".finetune-{secrets.token_hex(8)}")
    try:
        fresh.write_bytes(content)
        flush(fresh)
        if path.exists():
            shutil.copymode(path, fresh)
        fresh.replace(path)
    finally:
        fresh.unlink(missing_ok=True)


def exchange(a: Path, b: Path) -> bool:
    """Swaps two names in one step, if the system can."""
    in_working_folder, swap = -100, 2  # Linux's AT_FDCWD and RENAME_EXCHANGE
    rename = getattr(ctypes.CDLL(None), "renameat2", None)
    places = (in_working_folder, bytes(a), in_working_folder, bytes(b))
    return rename is not None and rename(*places, swap) == 0


class NewFolder:
    """Gathers files in `path`, on the disk of the folder that they are for."""

    def __init__(self, target: Path) -> None:
        self.target = target
        self.prefix = f".{self.target.name[:40]}.finetune-"
        nearest = next(each for each in (self.target, *self.target.parents) if each.exists())
        self.work = nearest / (self.prefix + secrets.token_hex(8))
        self.work.mkdir()
        if nearest == self.target:
            # This fails for a mount point, and within a folder that we may not write.
            with contextlib.suppress(OSError):
                self.work = self.work.rename(nearest.parent / self.work.name)
        self.lock = lock(self.work)
        self.path = self.work / "new"
        self.path.mkdir()

    def close(self) -> None:
        shutil.rmtree(self.work, ignore_errors=True)
        os.close(self.lock)

    def set_aside(self) -> Path:
        """Keeps files that could not take their place."""
        return self.path.rename(self.work.with_name(self.work.name.lstrip(".")))

    def commit(self, replaced: list[str]) -> None:
        """The target's files of those names go, and its others stay."""
        names = all_files_in(self.path)
        for name in names:
            flush(self.path / name)
        if not self.target.exists():
            self.target.parent.mkdir(parents=True, exist_ok=True)
            self.path.rename(self.target)
        elif not self.swap_folders(replaced):
            self.swap_files(replaced, names)
        remove_abandoned(self.work.parent, self.prefix)

    def swap_folders(self, replaced: list[str]) -> bool:
        """The user's files are linked into the new folder. Folders cannot be, and a shell whose
        working folder is swapped would be left in a deleted one."""

        def kept_in(folder: Path) -> list[Path]:
            """With folders in their own place, unless they hold only what is replaced."""
            return [each for each in folder.iterdir() if not is_replaced(each, folder)]

        def is_replaced(path: Path, folder: Path) -> bool:
            if path.is_dir() and not path.is_symlink():
                within = list(path.iterdir())
                return bool(within) and all(is_replaced(each, folder) for each in within)
            return str(path.relative_to(folder)) in replaced

        old, kept = self.target.stat(), kept_in(self.target)
        is_in_use = self.target in (Path.cwd(), *Path.cwd().parents)
        if is_in_use or old.st_uid != os.geteuid() or any(map(Path.is_dir, kept)):
            return False
        try:
            for each in kept:
                os.link(each, self.path / each.name, follow_symlinks=False)
            os.chown(self.path, -1, old.st_gid)
            shutil.copystat(self.target, self.path)
            os.utime(self.path)
        except OSError:
            return False
        if not exchange(self.path, self.target):
            return False
        for each in kept_in(self.path):  # which somebody may have written meanwhile
            each.replace(self.target / each.name)
        return True

    def swap_files(self, replaced: list[str], names: list[str]) -> None:
        """Nothing loads a folder without its config, which goes first and comes last. So even a
        kill between two of these renames leaves no mixture of models that loads."""

        def order(name: str) -> int:
            return -1 if name == MANIFEST else name in ("config.json", "adapter_config.json")

        old = self.work / "old"
        moves = [(self.target / each, old / each) for each in sorted(replaced, key=order)[::-1]]
        moves += [(self.path / each, self.target / each) for each in sorted(names, key=order)]
        with contextlib.ExitStack() as undoing:
            for source, destination in moves:
                destination.parent.mkdir(parents=True, exist_ok=True)
                source.rename(destination)
                undoing.callback(destination.rename, source)
            undoing.pop_all()
        for folder in sorted({(self.target / each).parent for each in replaced}, reverse=True):
            with contextlib.suppress(OSError):  # unless it is empty
                folder.rmdir()
