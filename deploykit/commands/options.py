"""Each command's arguments: its own, and the groups of options that it inherits from the layers that use them.

The fields ahead of `KW_ONLY` are positional. A class's docstring is its command's help.
"""

import math
from dataclasses import KW_ONLY, dataclass

from deploykit.core.choices import Choice, PConvForm, Precision
from deploykit.core.errors import DeploykitError
from deploykit.core.options import (
    ABOVE_ZERO,
    REQUIRED,
    CountOrAll,
    FrameSize,
    Number,
    OneOf,
    OptionalPath,
    Options,
    Range,
    Repeated,
    RequiredPath,
    Switch,
    Text,
)
from deploykit.data.options import DATA, PathOrIterable
from deploykit.gate.options import VAL_IMAGES, GateOptions, MetricOptions, ParityOptions
from deploykit.predictor.options import FramesFrom, PredictorOptions
from deploykit.sources.options import PathOrModule, SourceOptions
from deploykit.targets.options import ENGINE_FILE, TARGET, EngineOptions, TritonBackend

_MODEL = PathOrModule("A PyTorch checkpoint or an ONNX file.")
_BUNDLE = RequiredPath("The folder that export wrote.")
_OUTPUT_FLAGS = ("-o", "--output")
_ABOVE_ONE = Range(lambda times: 1 < times < math.inf, "Give a number above 1, such as 2 for twice as fast.")
_PERCENT = Range(lambda percent: 1 < percent <= 100, "Give a percentage above 1 and up to 100, such as 95.")
_EFFORTS = Range(lambda times: 0 <= times <= 1000, "Give a number from 0, which skips distillation, to 1000.")


@dataclass(kw_only=True)
class RewriteOptions(Options):
    """What both `export` and `inspect` rewrite a model for."""

    target: Text = TARGET
    pconv: OneOf[PConvForm] = OneOf(PConvForm, "The form to write each PConv in.", default=PConvForm.AUTO)


@dataclass
class ExportOptions(RewriteOptions, GateOptions, SourceOptions):
    """Rewrite, quantize and verify a model, and write its bundle."""

    model: PathOrModule = _MODEL
    _: KW_ONLY
    output: OptionalPath = OptionalPath(
        "The folder for the bundle. [default: ./<name>_deploy]", metavar="DIR", flags=_OUTPUT_FLAGS
    )
    fp16_pconv: Switch[bool] = Switch("Use INT8 wherever it is safe, and keep every PConv in FP16.", default=False)
    precision: OneOf[Precision | None] = OneOf(
        Precision, "The precision to export in. [default: the target's own, such as fp16 for a Jetson]"
    )
    int8_head: Switch[bool] = Switch("Use INT8 only in the convolutions of the head.", default=False)
    int8_share: Number[float | None] = Number(
        float,
        _PERCENT,
        "Use INT8 for at least this percentage of the work that can be INT8. 100 is full INT8. "
        "[default: from 90 to 100, by the error and the time of each layer, and less if the budget needs it]",
        metavar="PERCENT",
    )
    keep_float: Repeated[str, str] = Repeated(
        str, "Keep the modules that match this pattern out of INT8. It can be repeated.", metavar="GLOB"
    )
    calib: PathOrIterable = PathOrIterable("Calibrate on these images, in place of the dataset's.", metavar="PATH")
    frame: FrameSize = FrameSize(
        "Take a camera's BGR frames of this size as the input, and resize and normalize them in the graph. "
        "The width comes first, as in 1920x1080, and unlike --imgsz.",
        metavar="WxH",
    )
    raw_input: Switch[bool] = Switch("Take BGR bytes as the input, and normalize them in the graph.", default=False)
    top_k: Number[int | None] = Number(int, ABOVE_ZERO, "Pick the N best candidates in the graph.", metavar="N")
    tune: Switch[bool] = Switch("Choose between equal forms by timing them on the target's runtime.", default=False)
    speedup: Number[float | None] = Number(
        float,
        _ABOVE_ONE,
        "Prune and distil the model until it is X times as fast. It needs labelled images, or images and --metric.",
        metavar="X",
    )
    effort: Number[float | None] = Number(
        float, _EFFORTS, "Distil for X times the usual number of steps. [default: 1]", metavar="X"
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.effort is not None and self.speedup is None:
            raise DeploykitError(
                "--effort says how long --speedup works, and there is no --speedup.", "Give one, or drop --effort."
            )
        if self.frame and self.dynamic:
            raise DeploykitError("--frame fixes the sides, and --dynamic lets them vary.", "Use --dynamic-batch.")
        if self.implies_int8 and self.precision not in (None, Precision.INT8):
            raise DeploykitError(
                f"--fp16-pconv, --int8-head and --int8-share mean INT8, which contradicts {self.precision}.",
                "Drop one of the two: that option, or --precision.",
            )

    @property
    def frame_size(self) -> tuple[int, int] | None:
        return self.frame and (self.frame[1], self.frame[0])

    @property
    def implies_int8(self) -> bool:
        return self.fp16_pconv or self.int8_head or self.int8_share is not None


@dataclass
class CheckOptions(ParityOptions, SourceOptions):
    """Check that an export still computes what the model does. This is the parity gate."""

    model: PathOrModule = PathOrModule("A checkpoint or an ONNX file; or a bundle, to check against its own samples.")
    exported: OptionalPath = OptionalPath("A bundle, or an ONNX file from any exporter.")
    _: KW_ONLY
    engine: OptionalPath = ENGINE_FILE
    junit: OptionalPath = OptionalPath("Write the checks as JUnit XML.", metavar="FILE")
    markdown: OptionalPath = OptionalPath("Write a summary for a pull request.", metavar="FILE")
    report: OptionalPath = OptionalPath("Write the HTML report.", metavar="FILE")


@dataclass
class BuildOptions(MetricOptions, EngineOptions):
    """Build a bundle's engine on the device that will run it, and verify it there."""

    bundle: RequiredPath = _BUNDLE
    _: KW_ONLY
    data: PathOrIterable = DATA
    val_images: CountOrAll = VAL_IMAGES

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.val_images and not self.data:
            raise DeploykitError("--val-images draws from a dataset, and there is none.", "Name one with --data.")
        if self.compute_capability and (self.dla is not None or self.data or self.metric):
            raise DeploykitError(
                "--compute-capability builds for a GPU that is not here, so --dla, --data and --metric have no use.",
                "Drop them, or build on the device.",
            )


@dataclass
class InspectOptions(RewriteOptions, SourceOptions):
    """Show a model's blocks, what would be rewritten, and which targets can run it. Nothing is written."""

    model: PathOrModule = _MODEL


@dataclass
class LoadOptions(PredictorOptions):
    """Load a bundle as a predictor. Only Python offers this."""

    bundle: RequiredPath = _BUNDLE


@dataclass
class PredictOptions(PredictorOptions):
    """Run a bundle on images, a video or a camera, and write the predictions as drawings and as JSON."""

    bundle: RequiredPath = _BUNDLE
    source: FramesFrom = FramesFrom(
        "An image, a folder of images, a video, a camera's number, an RTSP address or a GStreamer pipeline.",
        default=REQUIRED,
    )
    _: KW_ONLY
    max_frames: Number[int | None] = Number(
        int, ABOVE_ZERO, "Stop after so many frames. [default: at the end, or for a camera at Ctrl-C]", metavar="N"
    )
    output: OptionalPath = OptionalPath(
        "The folder for the predictions. [default: ./<name>_predictions]", metavar="DIR", flags=_OUTPUT_FLAGS
    )


@dataclass
class BenchOptions(PredictorOptions):
    """Measure a bundle's throughput, and the latency of its preprocessing, inference and postprocessing."""

    bundle: RequiredPath = _BUNDLE
    _: KW_ONLY
    image: OptionalPath = OptionalPath(
        "A frame from your camera. [default: one of the bundle's samples]", metavar="FILE"
    )
    against: OneOf[Precision | None] = OneOf(Precision, "Also build and time the model in this precision.")
    profile: Switch[bool] = Switch("Also give the time of each PyTorch module.", default=False)
    seconds: Number[float] = Number(float, ABOVE_ZERO, "How long to measure for.", default=5, metavar="X")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.against is Precision.INT8:
            raise DeploykitError("--against int8 would need a calibration.", "Export in INT8, and bench that bundle.")


class Consumer(Choice):
    """The servers that `package` writes for."""

    TRITON = "triton"
    DEEPSTREAM = "deepstream"


@dataclass
class PackageOptions(Options):
    """Write a Triton model repository, or a DeepStream configuration."""

    bundle: RequiredPath = _BUNDLE
    consumer: OneOf[Consumer] = OneOf(Consumer, "The server that will read it.", default=REQUIRED, flags=["--for"])
    _: KW_ONLY
    backend: OneOf[TritonBackend | None] = OneOf(
        TritonBackend, "The back end that Triton uses. [default: the one that fits the bundle]"
    )
    output: OptionalPath = OptionalPath(
        "The folder to write. [default: ./<name>_triton or ./<name>_deepstream]", metavar="DIR", flags=_OUTPUT_FLAGS
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.backend and self.consumer is not Consumer.TRITON:
            raise DeploykitError("--backend chooses one of Triton's back ends, and this is not for Triton.", "Drop it.")


@dataclass
class DoctorOptions(Options):
    """Check this machine, and give the fix for each problem."""
