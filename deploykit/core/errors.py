"""The error that users see, and helpers for writing messages."""

import re
import traceback
from collections.abc import Iterable
from pathlib import Path

_PASSWORD = re.compile(r"(\b[a-z]{3,5}:[/\\]+[^/\s:]*:)\S*@", re.IGNORECASE)


class DeploykitError(Exception):
    """The input or the machine is at fault. The command line exits 2, with no traceback."""

    def __init__(self, cause: str, remedy: str) -> None:
        cause = _PASSWORD.sub(r"\1***@", cause)  # An address that is given in the wrong place is quoted as a path.
        super().__init__(cause, remedy)
        self.cause = cause
        self.remedy = remedy

    def __str__(self) -> str:
        return f"{self.cause}\n{self.remedy}"


def listing(names: Iterable[str], limit: int = 8) -> str:
    """Joins names for a message, and only counts those beyond `limit`."""
    names = list(names)
    shown = ", ".join(names[:limit])
    return f"{shown} and {len(names) - limit} more" if len(names) > limit else shown


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}" if number == 1 else f"{number} {noun}s"


def raised_in(error: BaseException) -> str:
    """Describes an exception from the user's code, with its line, in words that follow a subject."""
    package = Path(__file__).parent.parent
    frames = [
        frame for frame in traceback.extract_tb(error.__traceback__) if package not in Path(frame.filename).parents
    ]
    # A library that the user's code has called is rarely where the fault is.
    own_frames = [frame for frame in frames if frame.filename == frames[0].filename]
    where = f", at {own_frames[-1].filename}:{own_frames[-1].lineno}" if own_frames else ""
    return f"raised {type(error).__name__}: {error}{where}"
