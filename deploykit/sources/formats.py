"""Tells the kinds of model file apart, and names what else people hand over by mistake."""

import importlib.util
import re
from enum import Enum, auto
from pathlib import Path

from deploykit.core import sizes
from deploykit.core.errors import DeploykitError

_MISTAKES = {
    rb"version https://git-lfs": ("a Git LFS pointer", "Run `git lfs pull` to fetch the model itself."),
    rb"(\xef\xbb\xbf)?\s*<(!doctype|html|head|\?xml)": ("a web page", "Download the model again, from its raw link."),
    # The second is Ultralytics' form, which starts with the length of some JSON.
    rb'[fp]trt|...\0\{"': ("a TensorRT engine", "Give the checkpoint or ONNX file that it was built from."),
}


class Format(Enum):
    PICKLE = auto()
    SAFETENSORS = auto()
    ONNX = auto()


def format_of(path: Path) -> Format:
    if not path.is_file():
        cause = f"{path} is a folder, not a model." if path.is_dir() else f"{path} does not exist."
        raise DeploykitError(cause, "Give the path of a PyTorch checkpoint or an ONNX file.")
    with path.open("rb") as file:
        head = file.read(256)
    if not head:
        raise DeploykitError(f"{path} is empty.", "Copy or download the model again.")
    for start, (what, remedy) in _MISTAKES.items():
        if re.match(start, head, re.IGNORECASE | re.DOTALL):
            raise DeploykitError(f"{path} is {what}, not a model that can be exported.", remedy)
    if head[4:9] == b"\0\0\0\0{":  # The rest of a 64-bit length, and then JSON.
        found = Format.SAFETENSORS
    elif head.startswith((b"PK", b"\x80")):  # A zip archive, or the bare pickle of PyTorch before 1.6.
        found = Format.PICKLE
    elif path.suffix.lower() == ".onnx" or head.startswith(b"\x08"):
        return Format.ONNX
    else:
        raise DeploykitError(
            f"{path} is neither a PyTorch checkpoint nor an ONNX file.",
            "Give a file written by torch.save, safetensors or an ONNX exporter.",
        )
    require_checkpoint_size(path, path.stat().st_size)
    if importlib.util.find_spec("torch") is None:
        raise DeploykitError(
            f"{path} is a PyTorch checkpoint, and PyTorch is not installed.",
            "Export it on a machine that has PyTorch, and copy the bundle here.",
        )
    return found


def require_checkpoint_size(path: Path, size: int) -> None:
    sizes.require_at_most(
        sizes.CHECKPOINT_BYTES, size, f"The size of {path} in bytes", "Save the weights on their own."
    )
