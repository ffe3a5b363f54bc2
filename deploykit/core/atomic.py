"""Writes files and folders whole or not at all."""

import os
import shutil
import uuid
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from deploykit.core.errors import DeploykitError


@contextmanager
def reporting_write_errors(destination: Path) -> Iterator[None]:
    """Turns a failure to write into an error that names the place and the remedy."""
    try:
        yield
    except OSError as error:
        raise DeploykitError(
            f"{destination} cannot be written: {error}. What was there is unchanged.",
            "Free some disk space, or choose a place that you may write to.",
        ) from error


def _beside(path: Path, purpose: str) -> Path:
    return path.with_name(f".{path.name}.{purpose}")


def _write(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())  # Boards lose power, and a rename can reach the disk before the data does.


def replace_file(path: Path, content: bytes) -> None:
    staged = _beside(path, uuid.uuid4().hex)
    with reporting_write_errors(path):
        try:
            _write(staged, content)
            staged.replace(path)
        finally:
            staged.unlink(missing_ok=True)


def recover(folder: Path) -> None:
    """Puts the earlier folder back, if a process was killed between the two renames that replace it."""
    if not folder.exists() and (earlier := _beside(folder.resolve(), "earlier")).is_dir():
        earlier.rename(folder.resolve())


def replace_folder(folder: Path, files: Mapping[str, bytes], outdated: Collection[Path]) -> None:
    """Afterwards `folder` holds `files`, and whatever it held before that is not `outdated`."""
    folder = folder.resolve()
    staged = _beside(folder, uuid.uuid4().hex)
    earlier = _beside(folder, "earlier")
    dropped = {folder / name for name in [*map(Path, files), *outdated]}
    parents = {path.parent for path in dropped}

    def is_dropped(path: Path) -> bool:
        if path in dropped:
            return True
        if path not in parents:
            return False
        # One of our folders goes if it holds only our files. So does a link in its place, which could lead anywhere.
        return path.is_symlink() or not path.is_dir() or dropped.issuperset(path.iterdir())

    def not_carried_over(parent: str, names: list[str]) -> list[str]:
        return [name for name in names if is_dropped(Path(parent, name))]

    with reporting_write_errors(folder):
        try:
            if folder.exists():
                shutil.copytree(folder, staged, symlinks=True, ignore=not_carried_over)
            for name, content in files.items():
                _write(staged / name, content)
            shutil.rmtree(earlier, ignore_errors=True)
            if folder.exists():
                folder.rename(earlier)
            staged.rename(folder)
        finally:
            recover(folder)
            shutil.rmtree(staged, ignore_errors=True)
    shutil.rmtree(earlier, ignore_errors=True)


def new_log_file(path: Path) -> TextIO:
    """Opens a file that is flushed after each line, so that the log is complete even if the process is killed."""
    with reporting_write_errors(path):
        path.unlink(missing_ok=True)  # A link in its place could lead anywhere.
        return path.open("x", buffering=1, encoding="utf-8")


def write_in_place(path: Path, content: bytes) -> None:
    """Writes a file without replacing it, since a CI runner may hand over a pipe, or a file that it holds open."""
    with reporting_write_errors(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
