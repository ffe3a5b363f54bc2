"""The files that a server reads. They only copy and configure: no graph is changed here."""

from typing import NamedTuple


class Package(NamedTuple):
    files: dict[str, bytes]
    notes: list[str]


def one_line(name: str) -> str:
    """A class name, as a labels file can hold it."""
    return " ".join(name.replace(";", ",").split())
