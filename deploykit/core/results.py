"""What commands return. Results are data: only `report` and `cli` turn them into text."""

from pathlib import Path

from pydantic import computed_field

from deploykit.core.options import Choice, PConvForm, Precision
from deploykit.core.record import Record


class Verdict(Choice):
    FAILED = "failed"
    NUMERIC_ONLY = "numeric only"
    SIMULATED = "simulated on the CPU"
    VERIFIED = "verified on ONNX Runtime"
    ON_OPENVINO = "verified on OpenVINO"
    ON_NCNN = "verified on NCNN"
    ON_DEVICE = "verified on the device"
    BUILT = "built, not run"


class Check(Record):
    """One measured figure, and the most that it may be."""

    subject: str
    name: str
    value: float
    limit: float
    remedy: str = ""

    @computed_field  # type: ignore[prop-decorator]
    @property
    def passed(self) -> bool:
        return self.value <= self.limit  # False for NaN.


class Accuracy(Record):
    """The task's metric on labelled images, in points."""

    metric: str
    protocol: str
    images: int
    reference: float
    exported: float
    drop_interval: tuple[float, float]  # Paired 95% bootstrap.
    max_drop: float
    by_class: list[tuple[str, float, float]]  # Its name, the reference's score and the export's.


class Divergence(Record):
    """The first module whose output departs, with the relative RMS error going in and coming out, if it ran."""

    module: str
    error_before: float | None
    error_after: float | None


class LayerError(Record):
    module: str
    error: float
    meaning: str


class Parity(Record):
    verdict: Verdict
    precision: Precision  # As read from the graph.
    runtime: str
    images: int
    checks: tuple[Check, ...]
    agreement: dict[str, float]  # How far the decoded results differ.
    accuracy: Accuracy | None
    divergence: Divergence | None
    worst_layers: tuple[LayerError, ...]

    @computed_field  # type: ignore[prop-decorator]
    @property
    def passed(self) -> bool:
        return self.verdict is not Verdict.FAILED


class EngineLayer(Record):
    """A kernel, as TensorRT's inspector reports it."""

    name: str
    kind: str
    precision: Precision | None  # Of what it reads.
    nodes: tuple[str, ...]  # The ONNX nodes that it does the work of.


class CheckResult(Record):
    subject: str
    parity: Parity
    notes: tuple[str, ...]
    layers: tuple[EngineLayer, ...] = ()


class Block(Record):
    """A PConv. It is recorded when first recognised, because a folded one cannot be recognised again."""

    name: str
    channels: int
    convolved: tuple[int, int]
    join: str  # The traced graph's tensor that holds the convolved and the passed-through channels,
    joined_at: int  # and where in it the convolved ones start.
    form: PConvForm = PConvForm.SLICED
    convolutions: tuple[str, ...] = ()  # The nodes that now do its spatial work.


class GraphSize(Record):
    nodes: int
    convolutions: int
    multiply_adds: int
    weight_bytes: int


class Timing(Record):
    """A candidate rewrite, timed by `--tune`, in microseconds."""

    what: str
    before: float
    after: float
    faster: bool


class Rewrites(Record):
    applied: dict[str, int]
    declined: tuple[str, ...]
    blocks: tuple[Block, ...]
    timings: tuple[Timing, ...] = ()


class Inspection(Record):
    source: str
    target: str
    rewrites: Rewrites
    before: GraphSize
    after: GraphSize
    unsupported: dict[str, list[str]]  # By target.
    dla_fallbacks: dict[str, list[str]]  # The modules that would run on the GPU, by reason.
    notes: tuple[str, ...]


class BuildResult(Record):
    engine: Path
    engine_bytes: int
    tensorrt: str
    verdict: Verdict
    device: str = ""
    layers: tuple[EngineLayer, ...] = ()
    checks: tuple[Check, ...] = ()  # Of the layers' precisions.
    parity: Parity | None = None
    notes: tuple[str, ...] = ()

    @computed_field  # type: ignore[prop-decorator]
    @property
    def passed(self) -> bool:
        return self.verdict is not Verdict.FAILED


class PredictResult(Record):
    folder: Path
    images: int
    objects: int | None  # None for a task that finds none.
    runtime: str
    notes: tuple[str, ...]


class PackageResult(Record):
    folder: Path
    files: tuple[Path, ...]
    notes: tuple[str, ...]


class Latency(Record):
    """In milliseconds."""

    median: float
    p99: float


class Speed(Record):
    precision: Precision
    runtime: str
    runs: int
    stages: dict[str, Latency]  # Preprocessing, inference, postprocessing, and their total.
    images_per_second: float


class BenchResult(Record):
    frame: tuple[int, ...] | None  # Its height and width, for a model that reads images.
    batch: int
    power_mode: str | None
    speed: Speed
    against: Speed | None
    notes: tuple[str, ...]


class Finding(Record):
    topic: str
    state: str
    fix: str = ""
    blocks: bool = False  # Otherwise a fix is only needed for a job that this machine may never get.


class Diagnosis(Record):
    findings: tuple[Finding, ...]

    @computed_field  # type: ignore[prop-decorator]
    @property
    def passed(self) -> bool:
        return not any(finding.blocks for finding in self.findings)


class ExportResult(Record):
    source: str
    folder: Path  # The bundle, or after a failed gate the folder with the report.
    target: str
    precision: Precision
    rewrites: Rewrites
    before: GraphSize
    after: GraphSize
    int8_share: float
    conversions: int  # Places where a tensor passes between INT8 and float.
    pconvs_in_fp16: int
    parity: Parity
    notes: tuple[str, ...]
    engine: BuildResult | None = None

    @property
    def passed(self) -> bool:
        return self.parity.passed and (self.engine is None or self.engine.passed)
