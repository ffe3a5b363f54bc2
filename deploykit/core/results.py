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


class Grounds(Choice):
    """The strongest evidence that a result rests on."""

    LABELS = "labels"
    AGREEMENT = "agreement"
    NUMBERS = "numbers"


class Place(Choice):
    """Where the model under test ran."""

    SIMULATION = "simulation"
    RUNTIME = "runtime"
    DEVICE = "device"


class Result(Record):
    """What a command returns. One that checks nothing has passed once it has finished."""

    @computed_field  # type: ignore[prop-decorator]
    @property
    def passed(self) -> bool:
        return self._has_passed()

    def _has_passed(self) -> bool:
        return True


class Check(Record):
    """One measured figure, and the most that it may be. Bundle formats 1 and 2 record no id and no count."""

    id: str = ""  # It is the same in every run, whatever the wording and the options.
    subject: str
    name: str
    value: float
    limit: float
    compared: int | None = None  # How many values, images, classes or layers the figure comes from.
    problem: str = ""  # What is wrong, where a sentence says it better than the figure.
    remedy: str = ""

    @computed_field  # type: ignore[prop-decorator]
    @property
    def passed(self) -> bool:
        return self.compared != 0 and self.value <= self.limit  # A NaN is never within a limit.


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
    images_to_settle: int | None = None  # About how many more would bring the whole interval inside the budget.


class DetectionChanges(Record):
    """How the detections that a user sees, at the `--conf` in use, differ between the reference and the export."""

    conf: float
    reference: int
    lost: int
    gained: int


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
    evidence: Grounds | None = None  # Bundle formats 1 and 2 record neither this nor the place.
    place: Place | None = None
    precision: Precision  # The one whose limits were applied.
    runtime: str
    images: int
    checks: tuple[Check, ...]
    agreement: dict[str, float]  # How far the decoded results differ.
    detections: DetectionChanges | None = None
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


class CheckResult(Result):
    subject: str
    parity: Parity
    notes: tuple[str, ...]
    layers: tuple[EngineLayer, ...] = ()
    unconfirmed: tuple[str, ...] = ()  # The pinned nodes whose precision the engine's inspector does not show.

    def _has_passed(self) -> bool:
        return self.parity.passed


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


class Inspection(Result):
    source: str
    target: str
    rewrites: Rewrites
    before: GraphSize
    after: GraphSize
    unsupported: dict[str, list[str]]  # By target.
    dla_fallbacks: dict[str, list[str]]  # The modules that would run on the GPU, by reason.
    notes: tuple[str, ...]


class BuildResult(Result):
    engine: Path
    engine_bytes: int
    tensorrt: str
    verdict: Verdict
    device: str = ""
    layers: tuple[EngineLayer, ...] = ()
    checks: tuple[Check, ...] = ()  # For an engine that was not run. Otherwise they are in `parity`.
    unconfirmed: tuple[str, ...] = ()  # The pinned nodes whose precision the inspector does not show.
    parity: Parity | None = None
    notes: tuple[str, ...] = ()

    def _has_passed(self) -> bool:
        return self.verdict is not Verdict.FAILED


class PredictResult(Result):
    folder: Path
    images: int
    objects: int | None  # None for a task that finds none.
    runtime: str
    notes: tuple[str, ...]


class PackageResult(Result):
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


class BenchResult(Result):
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


class Diagnosis(Result):
    findings: tuple[Finding, ...]

    def _has_passed(self) -> bool:
        return not any(finding.blocks for finding in self.findings)


class ExportResult(Result):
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
    plans_judged: int = 1  # Each plan that the gate refuses is followed by a safer one.
    engine: BuildResult | None = None

    def _has_passed(self) -> bool:
        return self.parity.passed and (self.engine is None or self.engine.passed)
