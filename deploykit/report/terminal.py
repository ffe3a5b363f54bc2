"""Prints progress bars and summaries. Rich is given only plain text, since names come from users' files."""

import logging
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import TypeVar

from rich import progress
from rich.console import Console
from rich.table import Table
from rich.text import Text

from deploykit.core.progress import SILENT, Progress

T = TypeVar("T")
_STYLES = {"Failed": "red", "Where": "red", "Remedy": "yellow", "Try": "yellow", "Fix": "yellow"}
_LEAST_LABEL_WIDTH = 11
_SECONDS_BETWEEN_LINES = 60
_ARROW = "→"


class Bars(Progress):
    """Shows progress bars on standard error. A log file gets a line for each stage or minute in their place."""

    def __init__(self) -> None:
        self._console = Console(stderr=True, markup=False, highlight=False)

    @contextmanager
    def _bar(self, description: str, total: int | None) -> Iterator[progress.Progress]:
        if not self._console.is_terminal:
            self._console.print(f"{description}...")
        columns = [progress.TextColumn("{task.description}"), progress.BarColumn(), progress.TimeElapsedColumn()]
        if total is not None:
            columns += [progress.TextColumn("left:"), progress.TimeRemainingColumn()]
        with progress.Progress(
            *columns, console=self._console, transient=True, disable=not self._console.is_terminal
        ) as bar:
            bar.add_task(description, total=total)
            yield bar

    def track(self, items: Iterable[T], description: str, total: int) -> Iterator[T]:
        with self._bar(description, total) as bar:
            start = last_line = time.monotonic()
            for done, item in enumerate(items, start=1):
                yield item
                bar.advance(bar.task_ids[0])
                now = time.monotonic()
                if not self._console.is_terminal and now - last_line >= _SECONDS_BETWEEN_LINES and done < total:
                    last_line = now
                    left = timedelta(seconds=round((now - start) * (total - done) / done))
                    self._console.print(f"{description}: {done} of {total}, {left} left")

    @contextmanager
    def working(self, description: str) -> Iterator[None]:
        with self._bar(description, None):
            yield

    @contextmanager
    def fractions(self, description: str) -> Iterator[Callable[[float], None]]:
        with self._bar(description, None) as bar:
            yield lambda done: bar.update(bar.task_ids[0], completed=done, total=1)


class _LogLines(logging.Handler):
    """Prints each record of deploykit's log on standard error."""

    def emit(self, record: logging.LogRecord) -> None:
        style = "bold" if record.levelno >= logging.INFO else "dim"
        Console(stderr=True).print(_plain(record.getMessage(), style), soft_wrap=True)


@contextmanager
def reporting(*, verbose: bool) -> Iterator[Progress]:
    """Gives the progress bars to report to. With `verbose`, deploykit's log is printed in their place."""
    if not verbose:
        yield Bars()
        return
    logger = logging.getLogger("deploykit")
    handler = _LogLines()
    earlier_level = logger.level
    logger.addHandler(handler)
    logger.setLevel(logging.DEBUG)
    try:
        yield SILENT
    finally:
        logger.removeHandler(handler)
        logger.setLevel(earlier_level)


def _plain(text: str, style: str = "") -> Text:
    """Returns the text with a space for each control character.

    Otherwise a class name could move the cursor, or start a line that a CI runner takes for a command.
    """
    return Text("".join(character if character.isprintable() else " " for character in text), style)


def _arrow_for(console: Console) -> str:
    """Returns the arrow as this console can show it. Some encodings, such as a Windows pipe's, have none."""
    try:
        _ARROW.encode(console.encoding)
    except UnicodeEncodeError:
        return "->"
    return _ARROW


def print_notes(notes: Iterable[str]) -> None:
    for note in notes:
        Console(stderr=True).print(_plain(note, "dim"), soft_wrap=True)


def print_summary(title: str, rows: Iterable[tuple[str, str]], *, passed: bool) -> None:
    """Prints a result's title and its labelled rows on standard output."""
    console = Console()
    arrow = _arrow_for(console)
    rows = [(label, text.replace(_ARROW, arrow)) for label, text in rows]
    console.print(_plain(title, "bold green" if passed else "bold red"), soft_wrap=True)
    if not console.is_terminal:  # A log keeps each row on one line, where it can be searched for.
        width = max([_LEAST_LABEL_WIDTH, *(len(label) for label, _ in rows)])
        for label, text in rows:
            console.print(_plain(f"  {label:<{width}} {text}"), soft_wrap=True)
        return
    table = Table.grid(padding=(0, 2), pad_edge=True)
    table.add_column(style="bold", no_wrap=True)
    table.add_column(overflow="fold")
    for label, text in rows:
        table.add_row(label, _plain(text, _STYLES.get(label, "")))
    console.print(table)
