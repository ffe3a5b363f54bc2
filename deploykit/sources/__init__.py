"""From a model to a raw ONNX graph, and the reference to hold every later graph to."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

from deploykit.core.options import SourceOptions
from deploykit.core.progress import SILENT, Progress
from deploykit.sources.formats import Format, format_of
from deploykit.sources.onnx_file import load_onnx
from deploykit.sources.source import Source
from deploykit.sources.user_code import importable

if TYPE_CHECKING:
    from torch import nn

Model: TypeAlias = "Path | nn.Module"


def name_of_model(model: Model) -> str:
    return model.name if isinstance(model, Path) else type(model).__name__


def is_onnx(model: Model) -> bool:
    return isinstance(model, Path) and format_of(model) is Format.ONNX


@contextmanager
def open_source(model: Model, options: SourceOptions, progress: Progress = SILENT) -> Iterator[Source]:
    """The reference may import the user's code as it runs, so it is good only inside this context."""
    file = model if isinstance(model, Path) else None
    if file and is_onnx(file):
        yield replace(load_onnx(file, options), name=file.name, file=file)
        return
    with importable(options.code):
        with progress.stage("Loading and tracing"):
            from deploykit.sources import checkpoint  # An ONNX input needs no PyTorch.

            source = checkpoint.from_file(file, options) if file else checkpoint.from_memory(model, options)
        yield replace(source, name=name_of_model(model), file=file)
