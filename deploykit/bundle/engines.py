"""Engine files, and the record beside each that says where it was built."""

import hashlib
import json
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from deploykit.bundle.folder import replace_file
from deploykit.core.errors import DeploykitError
from deploykit.core.record import Record

ENGINE, FAILED_ENGINE, ULTRALYTICS_ENGINE = "model.engine", "model.failed.engine", "model.ultralytics.engine"
UNVERIFIED_ENGINE = "model.unverified.engine"
# All that `build` writes, and so a new export removes.
PATTERNS = tuple(
    f"{name}{suffix}"
    for name in (ENGINE, FAILED_ENGINE, UNVERIFIED_ENGINE, ULTRALYTICS_ENGINE, "model.rtx-sm*.engine")
    for suffix in ("", ".json")
)
_MAGIC = (b"ftrt", b"ptrt")


class Origin(Record):
    tensorrt: str
    gpu: str | None  # None where pycuda was not there to ask.
    dla: int | None = None
    verified: bool | None = None  # Whether it ran and passed the gate. deploykit 0.2 did not record that.
    sha256: str = ""  # Of the plan, since trtexec may write over it and leave this record.


def rtx_engine(compute_capability: str) -> str:
    return f"model.rtx-sm{compute_capability.replace('.', '')}.engine"


def _record(path: Path) -> Path:
    return path.with_name(f"{path.name}.json")


def write_engine(path: Path, plan: bytes, origin: Origin, header: Mapping[str, Any] | None = None) -> None:
    """With `header`, in Ultralytics' form: the length of that JSON, the JSON, and then the plan."""
    prefix = json.dumps(header).encode() if header else b""
    replace_file(path, (len(prefix).to_bytes(4, "little") + prefix if prefix else b"") + plan)
    signed = origin.model_copy(update={"sha256": hashlib.sha256(plan).hexdigest()})
    replace_file(_record(path), signed.model_dump_json(indent=1).encode())


def read_engine(path: Path) -> tuple[bytes, Origin | None]:
    """The bare plan, and its origin if deploykit built it."""
    if not path.is_file():
        raise DeploykitError(f"There is no engine at {path}.", "Run `deploykit build` on the bundle.")
    plan = path.read_bytes()
    if plan[4:5] == b"{" and not plan.startswith(_MAGIC):
        plan = plan[4 + int.from_bytes(plan[:4], "little") :]
    if not plan.startswith(_MAGIC):
        raise DeploykitError(
            f"{path} is not a TensorRT engine.", "Give a file that trtexec or `deploykit build` wrote."
        )
    with suppress(FileNotFoundError, ValidationError):
        origin = Origin.model_validate_json(_record(path).read_bytes())
        if origin.sha256 == hashlib.sha256(plan).hexdigest():
            return plan, origin
    return plan, None


def may_be_verified(path: Path, here: Origin) -> bool:
    """Whether an engine lies at `path` that may have passed the gate, and that this TensorRT can still load."""
    try:
        _, origin = read_engine(path)
    except DeploykitError:
        return False
    return origin is None or (origin.verified is not False and origin.tensorrt == here.tensorrt)


def require_origin(path: Path, origin: Origin, here: Origin) -> None:
    if origin.tensorrt != here.tensorrt or (origin.gpu and here.gpu and origin.gpu != here.gpu):
        raise DeploykitError(
            f"{path} was built with {origin.tensorrt} for {origin.gpu or 'an unknown GPU'}, "
            f"and this is {here.tensorrt} on {here.gpu or 'an unknown GPU'}.",
            "An engine loads only where it was built. Run `deploykit build` on this device.",
        )
