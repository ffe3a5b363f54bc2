"""What a user can ask for. Free of heavy imports, so that `--help` is quick."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum
from pathlib import Path
from typing import Literal

from deploykit.core.errors import DeploykitError

DEFAULT_CONF, DEFAULT_IOU = 0.25, 0.7
DEFAULT_VAL_IMAGES = 1000
PREPROCESSING_OPTIONS = ("resize", "interpolation", "mean", "std", "bgr")
ImageCount = int | Literal["all"]


class Choice(str, Enum):
    def __str__(self) -> str:
        return str(self.value)


class Precision(Choice):
    FP32 = "fp32"
    FP16 = "fp16"
    INT8 = "int8"


class PConvForm(Choice):
    AUTO = "auto"
    SLICED = "sliced"
    GROUPED = "grouped"
    DENSE = "dense"
    FOLDED = "folded"


class Resize(Choice):
    LETTERBOX = "letterbox"
    STRETCH = "stretch"
    CROP = "crop"
    SQUASH = "squash"  # As timm names it: stretched a little past the input's size, and then cropped.


class Interpolation(Choice):
    """OpenCV's bilinear filter does not antialias. The others are Pillow's, which do, as in torchvision and timm."""

    OPENCV = "opencv"
    BILINEAR = "bilinear"
    BICUBIC = "bicubic"


class TaskName(Choice):
    DETECT = "detect"
    SEGMENT = "segment"
    POSE = "pose"
    OBB = "obb"
    CLASSIFY = "classify"
    LANDMARKS = "landmarks"
    TENSORS = "tensors"

    @property
    def finds_objects(self) -> bool:
        return self in (TaskName.DETECT, TaskName.SEGMENT, TaskName.POSE, TaskName.OBB)


class Provider(Choice):
    CPU = "cpu"
    CUDA = "cuda"
    TENSORRT = "tensorrt"


class Consumer(Choice):
    TRITON = "triton"
    DEEPSTREAM = "deepstream"


class TritonBackend(Choice):
    TENSORRT = "tensorrt"
    ONNXRUNTIME = "onnxruntime"


def _require_probability(flag: str, value: float | None) -> None:
    if value is not None and not 0 < value < 1:
        raise DeploykitError(f"{flag} {value} is out of range.", "Give a value between 0 and 1.")


def _require_not_negative(flag: str, value: float | None) -> None:
    if value is not None and not value >= 0:
        raise DeploykitError(f"{flag} is {value}.", "Give 0 or more.")


def _require_image_count(count: ImageCount | None) -> None:
    if isinstance(count, int) and count < 1:
        raise DeploykitError(f"--val-images is {count}.", "Give 1 or more, or `all`.")


def _require_positive(flag: str, value: float | None) -> None:
    if value is not None and not 0 < value < math.inf:
        raise DeploykitError(f"{flag} is {value}.", "Give a number above 0.")


@dataclass(frozen=True, kw_only=True)
class SourceOptions:
    """How to load a model and feed it. None means: take it from the checkpoint."""

    code: Sequence[Path] = ()
    arch: str | None = None
    data: Path | None = None
    task: TaskName | None = None
    imgsz: int | tuple[int, int] | None = None
    batch: int | None = None
    dynamic: bool = False
    mean: Sequence[float] | None = None
    std: Sequence[float] | None = None
    bgr: bool | None = None
    resize: Resize | None = None
    interpolation: Interpolation | None = None

    def __post_init__(self) -> None:
        if self.size and min(self.size) < 1:
            raise DeploykitError(f"--imgsz {self.imgsz} is not a size.", "Give pixels, such as 640 or 384x640.")
        if self.batch is not None and self.batch < 1:
            raise DeploykitError(f"--batch {self.batch} is not a batch size.", "Give 1 or more.")
        if self.mean and max(self.mean) > 1:
            raise DeploykitError(
                "--mean is above 1, but it applies to pixels already scaled to 0..1.", "Divide --mean and --std by 255."
            )
        if self.std and min(self.std) <= 0:
            raise DeploykitError("--std must be above 0.", "Give 1 for a model that does not divide its input.")

    @property
    def size(self) -> tuple[int, int] | None:
        return (self.imgsz, self.imgsz) if isinstance(self.imgsz, int) else self.imgsz


@dataclass(frozen=True, kw_only=True)
class InspectOptions(SourceOptions):
    target: str | None = None  # The board's own JetPack on a Jetson, and JetPack 6 elsewhere.
    pconv: PConvForm = PConvForm.AUTO


@dataclass(frozen=True, kw_only=True)
class GateOptions(SourceOptions):
    max_drop: float | None = None
    min_score: float | None = None
    val_images: ImageCount | None = None
    conf: float | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        _require_not_negative("--max-drop", self.max_drop)
        _require_not_negative("--min-score", self.min_score)
        _require_image_count(self.val_images)
        _require_probability("--conf", self.conf)
        _require_not_negative("--seed", self.seed)


@dataclass(frozen=True, kw_only=True)
class CheckOptions(GateOptions):
    precision: Precision | None = None
    atol: float | None = None
    rtol: float | None = None
    junit: Path | None = None
    markdown: Path | None = None
    report: Path | None = None
    engine: Path | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        _require_not_negative("--atol", self.atol)
        _require_not_negative("--rtol", self.rtol)


@dataclass(frozen=True, kw_only=True)
class ExportOptions(InspectOptions, GateOptions):
    output: Path | None = None
    precision: Precision | None = None
    fp16_pconv: bool = False
    int8_head: bool = False
    keep_float: Sequence[str] = ()
    tune: bool = False
    calib: Path | None = None
    raw_input: bool = False
    top_k: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        _require_positive("--top-k", self.top_k)
        if (self.fp16_pconv or self.int8_head) and self.precision not in (None, Precision.INT8):
            raise DeploykitError(
                f"--fp16-pconv and --int8-head mean INT8, which contradicts --precision {self.precision}.",
                "Drop one of the two.",
            )

    def precision_or(self, default: Precision) -> Precision:
        return Precision.INT8 if self.fp16_pconv or self.int8_head else self.precision or default


@dataclass(frozen=True, kw_only=True)
class BuildOptions:
    compute_capability: str | None = None
    dla: int | None = None
    workspace: float | None = None  # In GiB.
    data: Path | None = None
    val_images: ImageCount | None = None
    ultralytics: bool = False

    def __post_init__(self) -> None:
        _require_image_count(self.val_images)
        if self.val_images and not self.data:
            raise DeploykitError("--val-images draws from a dataset, and there is none.", "Name one with --data.")
        _require_positive("--workspace", self.workspace)
        if self.compute_capability and (self.dla is not None or self.data):
            raise DeploykitError(
                "--compute-capability builds for a GPU that is not here, so --dla and --data have no use.",
                "Drop them, or build on the device.",
            )


@dataclass(frozen=True, kw_only=True)
class RunOptions:
    """How to run a bundle. With neither an engine nor a provider, it runs on its own target."""

    engine: Path | None = None
    provider: Provider | None = None
    threads: int | None = None
    conf: float | None = None
    iou: float = DEFAULT_IOU

    def __post_init__(self) -> None:
        _require_probability("--conf", self.conf)
        _require_probability("--iou", self.iou)
        _require_positive("--threads", self.threads)
        if self.engine and self.provider:
            raise DeploykitError("--engine runs on TensorRT, and --provider on ONNX Runtime.", "Drop one of the two.")


@dataclass(frozen=True, kw_only=True)
class PredictOptions(RunOptions):
    output: Path | None = None


@dataclass(frozen=True, kw_only=True)
class BenchOptions(RunOptions):
    image: Path | None = None
    against: Precision | None = None
    seconds: float = 5

    def __post_init__(self) -> None:
        super().__post_init__()
        _require_positive("--seconds", self.seconds)
        if self.against is Precision.INT8:
            raise DeploykitError("--against int8 would need a calibration.", "Export in INT8, and bench that bundle.")


@dataclass(frozen=True, kw_only=True)
class PackageOptions:
    consumer: Consumer
    backend: TritonBackend | None = None
    output: Path | None = None

    def __post_init__(self) -> None:
        if self.backend and self.consumer is not Consumer.TRITON:
            raise DeploykitError("--backend is one of Triton's.", "Drop it.")
