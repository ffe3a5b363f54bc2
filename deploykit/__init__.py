"""From a trained vision checkpoint to a fast, verified model on an edge device.

Each function takes its command's options as keywords, and imports what it needs only when called. A failed gate is a
result; bad input raises `DeploykitError`.
"""

import warnings
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from deploykit.core.errors import DeploykitError
from deploykit.core.options import (
    BenchOptions,
    BuildOptions,
    CheckOptions,
    ExportOptions,
    InspectOptions,
    PackageOptions,
    PredictOptions,
    RunOptions,
)

if TYPE_CHECKING:
    from torch import nn

    from deploykit.core.results import (
        BenchResult,
        BuildResult,
        CheckResult,
        ExportResult,
        Inspection,
        PackageResult,
        PredictResult,
    )
    from deploykit.predictor import Predictor

    Model = str | PathLike[str] | nn.Module

__all__ = ["DeploykitError", "bench", "build", "check", "export", "inspect", "load", "package", "predict"]


T = TypeVar("T")


def _validated(options: type[T], keywords: dict[str, Any]) -> T:
    from deploykit.core.validation import validated

    return validated(options, keywords)


def _as_model(model: "Model") -> "Path | nn.Module":
    return Path(model) if isinstance(model, str | PathLike) else model


def export(model: "Model", **options: Any) -> "ExportResult":
    """Rewrites, quantises and verifies a checkpoint, an ONNX file or a module, and writes its bundle."""
    from deploykit.pipeline.export import export

    return export(_as_model(model), _validated(ExportOptions, options))


def check(first: "Model", second: str | PathLike[str] | None = None, **options: Any) -> "CheckResult":
    """Compares a bundle with its stored samples; or a model with a bundle or an ONNX file, in that order."""
    from deploykit.pipeline.check import check

    return check(_as_model(first), None if second is None else Path(second), _validated(CheckOptions, options))


def build(bundle: str | PathLike[str], **options: Any) -> "BuildResult":
    """Builds a bundle's TensorRT engine, and verifies it."""
    from deploykit.pipeline.build import build

    return build(Path(bundle), _validated(BuildOptions, options))


def inspect(model: "Model", **options: Any) -> "Inspection":
    """Tells what an export would do to a model, and writes nothing."""
    from deploykit.pipeline.inspect import inspect

    return inspect(_as_model(model), _validated(InspectOptions, options))


def load(bundle: str | PathLike[str], **options: Any) -> "Predictor":
    """A callable from images to findings. It warns if the CPU has to stand in for a GPU."""
    from deploykit.bundle.reading import Bundle
    from deploykit.predictor.loading import load

    predictor = load(Bundle.open(Path(bundle)), _validated(RunOptions, options))
    for note in predictor.notes:
        warnings.warn(note, stacklevel=2)
    return predictor


def predict(bundle: str | PathLike[str], source: str | PathLike[str], **options: Any) -> "PredictResult":
    """Runs a bundle on an image, a folder or a video, and writes drawn results and JSON."""
    from deploykit.pipeline.predict import predict

    return predict(Path(bundle), Path(source), _validated(PredictOptions, options))


def bench(bundle: str | PathLike[str], **options: Any) -> "BenchResult":
    """Measures a bundle's latency and throughput."""
    from deploykit.pipeline.bench import bench

    return bench(Path(bundle), _validated(BenchOptions, options))


def package(bundle: str | PathLike[str], consumer: str, **options: Any) -> "PackageResult":
    """Writes the folder that `consumer` reads: "triton" or "deepstream"."""
    from deploykit.pipeline.package import package

    return package(Path(bundle), _validated(PackageOptions, options | {"consumer": consumer}))
