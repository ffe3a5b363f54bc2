"""From a trained vision checkpoint to a fast, verified model on an edge device.

Each function takes its command's options as keywords, and imports what it needs only when called. A failed gate is a
result; bad input raises `DeploykitError`.
"""

from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

from deploykit.core.errors import DeploykitError

if TYPE_CHECKING:
    from deploykit.core.results import BuildResult, CheckResult, ExportResult, Inspection

__all__ = ["DeploykitError", "build", "check", "export", "inspect"]


def export(model: str | PathLike[str], **options: Any) -> "ExportResult":
    """Rewrites, quantises and verifies a checkpoint or an ONNX file, and writes its bundle."""
    from deploykit.core.options import ExportOptions
    from deploykit.core.validation import validated
    from deploykit.pipeline.export import export

    return export(Path(model), validated(ExportOptions, options))


def check(first: str | PathLike[str], second: str | PathLike[str] | None = None, **options: Any) -> "CheckResult":
    """Compares a bundle with its stored samples; or a model with a bundle or an ONNX file, in that order."""
    from deploykit.core.options import CheckOptions
    from deploykit.core.validation import validated
    from deploykit.pipeline.check import check

    return check(Path(first), None if second is None else Path(second), validated(CheckOptions, options))


def build(bundle: str | PathLike[str], **options: Any) -> "BuildResult":
    """Builds a bundle's TensorRT engine."""
    from deploykit.core.options import BuildOptions
    from deploykit.core.validation import validated
    from deploykit.pipeline.build import build

    return build(Path(bundle), validated(BuildOptions, options))


def inspect(model: str | PathLike[str], **options: Any) -> "Inspection":
    """Tells what an export would do to a model, and writes nothing."""
    from deploykit.core.options import InspectOptions
    from deploykit.core.validation import validated
    from deploykit.pipeline.inspect import inspect

    return inspect(Path(model), validated(InspectOptions, options))
