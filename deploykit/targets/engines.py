"""Engine files, and the record beside each that says where it was built."""

import hashlib
from contextlib import suppress
from pathlib import Path
from typing import Literal, NamedTuple

from pydantic import ConfigDict, Field, ValidationError

from deploykit.core.atomic import replace_file
from deploykit.core.errors import DeploykitError
from deploykit.core.record import Record


class EngineOrigin(Record):
    """Where an engine was built. The aliases are the keys of the record's file."""

    model_config = ConfigDict(populate_by_name=True)

    # The builder's name and version.
    builder: str = Field(validation_alias="tensorrt", serialization_alias="tensorrt")
    # The device's name, or None if there was no way to ask for it.
    device: str | None = Field(validation_alias="gpu", serialization_alias="gpu")
    dla: int | None = None  # The DLA core that the engine runs on.
    verified: bool | None = None  # Whether it ran and passed the gate. Older records do not say.
    sha256: str = ""  # The engine's own hash, since another tool may write over it and leave this record.


class SerializedEngine(NamedTuple):
    content: bytes
    origin: EngineOrigin | None  # It is None for an engine that another tool built.


def record_path(path: Path) -> Path:
    """Returns the path of the record that belongs to an engine's file."""
    return path.with_name(f"{path.name}.json")


def write_engine(path: Path, content: bytes, origin: EngineOrigin, header: bytes = b"") -> None:
    """Writes an engine after an optional header, and its record beside it."""
    replace_file(path, header + content)
    record = origin.model_copy(update={"sha256": hashlib.sha256(content).hexdigest()})
    replace_file(record_path(path), record.model_dump_json(indent=1, by_alias=True).encode())


def recorded_origin(path: Path, content: bytes) -> EngineOrigin | None:
    """Returns the record beside an engine's file, if there is one and it describes this very content."""
    with suppress(FileNotFoundError, ValidationError):
        origin = EngineOrigin.model_validate_json(record_path(path).read_bytes())
        if origin.sha256 == hashlib.sha256(content).hexdigest():
            return origin
    return None


def require_same_origin(path: Path, origin: EngineOrigin, here: EngineOrigin) -> None:
    """Raises if the engine comes from another builder or device. A device that is unknown counts as the same."""
    is_other_device = origin.device and here.device and origin.device != here.device
    if origin.builder != here.builder or is_other_device:
        raise DeploykitError(
            f"{path} was built with {origin.builder} for {origin.device or 'an unknown GPU'}, "
            f"and this is {here.builder} on {here.device or 'an unknown GPU'}.",
            "An engine loads only where it was built. Run `deploykit build` on this device. "
            "A Jetson's power mode can turn multiprocessors off, so choose the mode first.",
        )


def marked(name: str, mark: Literal["failed", "unverified"]) -> str:
    """Returns the name of an engine that is kept beside the accepted one, such as `model.failed.engine`."""
    return f"{Path(name).stem}.{mark}{Path(name).suffix}"
