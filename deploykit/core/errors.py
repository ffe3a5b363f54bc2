"""The one error that users see."""

from collections.abc import Iterable


class DeploykitError(Exception):
    """The input or the machine is at fault. The command line exits 2, with no traceback."""

    def __init__(self, cause: str, remedy: str) -> None:
        super().__init__(cause, remedy)
        self.cause, self.remedy = cause, remedy

    def __str__(self) -> str:
        return f"{self.cause}\n{self.remedy}"


def listing(names: Iterable[str], limit: int = 8) -> str:
    """Names for a message, cut short when there are many."""
    names = list(names)
    return ", ".join(names[:limit]) + (f" and {len(names) - limit} more" if len(names) > limit else "")


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}" if number == 1 else f"{number} {noun}s"
