"""From a model file to a raw ONNX graph, and the reference to hold every later graph to."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from deploykit.core.options import SourceOptions
from deploykit.core.progress import SILENT, Progress
from deploykit.sources.formats import is_checkpoint
from deploykit.sources.onnx_file import load_onnx
from deploykit.sources.source import Source
from deploykit.sources.user_code import importable


@contextmanager
def open_source(path: Path, options: SourceOptions, progress: Progress = SILENT) -> Iterator[Source]:
    """The reference may import the user's code as it runs, so it is good only inside this context."""
    if not is_checkpoint(path):
        yield load_onnx(path, options)
        return
    with importable(options.code):
        with progress.stage("Loading and tracing"):
            from deploykit.sources.checkpoint import load_checkpoint  # An ONNX input needs no PyTorch.

            source = load_checkpoint(path, options)
        yield source
