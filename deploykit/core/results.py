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


class CheckResult(Record):
    subject: str
    parity: Parity
    notes: tuple[str, ...]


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
    notes: tuple[str, ...]


class BuildResult(Record):
    engine: Path
    engine_bytes: int
    tensorrt: str
    verdict: Verdict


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
