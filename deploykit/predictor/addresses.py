"""Tells what a source of frames is: a path, a camera, a network address or a GStreamer pipeline.

An address or a pipeline may hold a password, so `Address.name` is all of it that may ever be shown or stored.
"""

import re
from dataclasses import dataclass, field
from enum import Enum, auto
from os import PathLike, fspath
from pathlib import Path
from urllib.parse import quote

from deploykit.core.errors import DeploykitError, listing

Location = str | int | PathLike[str]
_SCHEMES = ("rtsp", "rtsps", "rtmp", "http", "https")
# The credentials end at the last @, since people do not escape the ones in their passwords.
_URL = re.compile(r"(?P<scheme>[a-z][a-z0-9+]+):/+(?:(?P<login>.*)@)?(?P<host>[^/?#]*)(?P<rest>.*)", re.I | re.S)
_CAMERA = re.compile(r"(?:/dev/video)?([0-9]{1,3})")
_PIPELINE = re.compile(r"(?P<source>\w+)\b.*!\s*\w", re.S)
_PIPELINE_THAT_ENDS = re.compile(r"filesrc\b|num-buffers\s*=|uri\s*=\W*file:")


class Kind(Enum):
    PATH = auto()
    CAMERA = auto()
    NETWORK = auto()
    PIPELINE = auto()


@dataclass(frozen=True)
class Address:
    kind: Kind
    name: str
    text: str = field(repr=False)  # What OpenCV opens.

    @property
    def stem(self) -> str:
        """A name for the files that hold its predictions."""
        if self.kind is Kind.PATH:
            return Path(self.text).resolve().stem
        return re.sub(r"\W+", "_", self.name.rpartition("/")[2].removeprefix("the ")).strip("_")

    @property
    def says_that_it_ends(self) -> bool:
        return self.kind is Kind.PATH or (self.kind is Kind.PIPELINE and bool(_PIPELINE_THAT_ENDS.search(self.text)))


def address_of(source: Location) -> Address:
    """Reads a source as the user gives it. A path that exists is always taken as a path."""
    if not isinstance(source, str | int | PathLike):
        raise DeploykitError(f"A {type(source).__name__} is no source of frames.", "Give a path, a number or text.")
    given = str(source) if isinstance(source, int) else fspath(source)
    text = given.strip()
    is_path = not isinstance(source, int) and _exists(given)
    # The names under /dev/v4l/by-id, which outlast a restart, are links to /dev/videoN.
    if camera := _CAMERA.fullmatch(str(Path(given).resolve()) if is_path else text):
        return Address(Kind.CAMERA, f"camera {camera[1]}", camera[1])
    if is_path:
        return Address(Kind.PATH, given, given)
    if url := _URL.fullmatch(text):
        return _network_address(url)
    if pipeline := _PIPELINE.match(text):
        return Address(Kind.PIPELINE, f"the {pipeline['source']} pipeline", text)
    without_login = text.rpartition("@")[2] if ":" in text.rpartition("@")[0] else text
    raise DeploykitError(
        f"{without_login} does not exist.",
        "Give an image, a folder, a video, a camera's number, an address such as rtsp://..., or a GStreamer pipeline.",
    )


def _exists(path: str) -> bool:
    try:
        return bool(path) and Path(path).exists()
    except OSError:  # A pipeline can be longer than any file's name.
        return False


def _network_address(url: re.Match[str]) -> Address:
    scheme = url["scheme"].lower()
    if scheme not in _SCHEMES:
        raise DeploykitError(f"{scheme}:// is not an address that deploykit reads.", f"Use {listing(_SCHEMES)}.")
    # Unescaped, a / or a # in a password would make FFmpeg take a part of it for the host, and print that.
    login = quote(url["login"], safe=":%") + "@" if url["login"] else ""
    # Some cameras take their password in the path or the query, so the name has neither.
    return Address(Kind.NETWORK, f"{scheme}://{url['host']}", f"{scheme}://{login}{url['host']}{url['rest']}")
