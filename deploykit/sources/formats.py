"""Tells a checkpoint from an ONNX file, and names what else people hand over by mistake."""

import importlib.util
from pathlib import Path

from deploykit.core.errors import DeploykitError

_DOWNLOAD_AGAIN = "Download the model again, from its raw link."
_MISTAKES = {
    b"version https://git-lfs": ("a Git LFS pointer", "Run `git lfs pull` to fetch the model itself."),
    b"<!doctype": ("a web page", _DOWNLOAD_AGAIN),
    b"<html": ("a web page", _DOWNLOAD_AGAIN),
    b"ftrt": ("a TensorRT engine", "Give the checkpoint or ONNX file that it was built from."),
    b"ptrt": ("a TensorRT engine", "Give the checkpoint or ONNX file that it was built from."),
}


def is_checkpoint(path: Path) -> bool:
    if not path.is_file():
        cause = f"{path} is a folder, not a model." if path.is_dir() else f"{path} does not exist."
        raise DeploykitError(cause, "Give the path of a PyTorch checkpoint or an ONNX file.")
    with path.open("rb") as file:
        head = file.read(64)
    if not head:
        raise DeploykitError(f"{path} is empty.", "Copy or download the model again.")
    for start, (what, remedy) in _MISTAKES.items():
        if head.lstrip().lower().startswith(start):
            raise DeploykitError(f"{path} is {what}, not a model that can be exported.", remedy)
    if not head.startswith((b"PK", b"\x80")):  # A zip archive, or the bare pickle of PyTorch before 1.6.
        if path.suffix.lower() != ".onnx" and not head.startswith(b"\x08"):
            raise DeploykitError(
                f"{path} is neither a PyTorch checkpoint nor an ONNX file.",
                "Give a file written by torch.save or an ONNX exporter.",
            )
        return False
    if importlib.util.find_spec("torch") is None:
        raise DeploykitError(
            f"{path} is a PyTorch checkpoint, and PyTorch is not installed.",
            "Export it on a machine that has PyTorch, and copy the bundle here.",
        )
    return True
