"""The Python entry points. Each imports what it needs only when it is called, so that `import deploykit` is quick."""

import warnings
from typing import TYPE_CHECKING

from deploykit.commands.options import (
    BenchOptions,
    BuildOptions,
    CheckOptions,
    ExportOptions,
    InspectOptions,
    LoadOptions,
    PackageOptions,
    PredictOptions,
)
from deploykit.core.entry_points import with_arguments_of

if TYPE_CHECKING:
    from deploykit.predictor.predictor import Predictor
    from deploykit.results import (
        BenchResult,
        BuildResult,
        CheckResult,
        ExportResult,
        Inspection,
        PackageResult,
        PredictResult,
    )


@with_arguments_of(ExportOptions)
def export(options: ExportOptions) -> "ExportResult":
    """Rewrites, quantizes and verifies a checkpoint, an ONNX file or an `nn.Module`, and writes its bundle.

    A module is copied, and left as it was. If the gate fails, `result.passed` is false, an earlier bundle stays whole,
    and `result.folder` holds the report.

    Example:
        result = deploykit.export("best.pt", fp16_pconv=True, data="data.yaml")
        assert result.passed
    """
    from deploykit.commands.export import run

    return run(options)


@with_arguments_of(CheckOptions)
def check(options: CheckOptions) -> "CheckResult":
    """Compares a bundle with its stored samples, or a model with a bundle or an ONNX file.

    Example:
        assert deploykit.check("best.pt", "best_deploy", max_drop=0.5).passed
    """
    from deploykit.commands.check import run

    return run(options)


@with_arguments_of(BuildOptions)
def build(options: BuildOptions) -> "BuildResult":
    """Builds a bundle's engine on this device, verifies it, and writes it into the bundle.

    Example:
        engine = deploykit.build("best_deploy").engine
    """
    from deploykit.commands.build import run

    return run(options)


@with_arguments_of(InspectOptions)
def inspect(options: InspectOptions) -> "Inspection":
    """Tells what an export would do to a model, and writes nothing.

    Example:
        pconvs = deploykit.inspect("best.pt").rewrites.blocks
    """
    from deploykit.commands.inspect import run

    return run(options)


@with_arguments_of(PredictOptions)
def predict(options: PredictOptions) -> "PredictResult":
    """Runs a bundle on images, a video or a camera, and writes the predictions as drawings and as JSON.

    Example:
        folder = deploykit.predict("best_deploy", "photos", conf=0.4).folder
    """
    from deploykit.commands.predict import run

    return run(options)


@with_arguments_of(BenchOptions)
def bench(options: BenchOptions) -> "BenchResult":
    """Measures a bundle's latency and throughput.

    Example:
        milliseconds = deploykit.bench("best_deploy").speed.stages["total"].median
    """
    from deploykit.commands.bench import run

    return run(options)


@with_arguments_of(PackageOptions)
def package(options: PackageOptions) -> "PackageResult":
    """Writes the folder that Triton or DeepStream reads.

    Example:
        repository = deploykit.package("best_deploy", "triton").folder
    """
    from deploykit.commands.package import run

    return run(options)


@with_arguments_of(LoadOptions)
def load(options: LoadOptions) -> "Predictor":
    """Returns a callable from images to predictions. It warns if the CPU has to stand in for a GPU.

    Example:
        with deploykit.load("best_deploy") as detect:
            boxes = detect("photo.jpg").boxes
    """
    from deploykit.bundle.reading import Bundle
    from deploykit.predictor.loading import load_predictor

    predictor = load_predictor(Bundle.open(options.bundle), options)
    for note in predictor.notes:
        warnings.warn(note, stacklevel=3)  # The third frame up is the caller of the decorated function.
    return predictor
