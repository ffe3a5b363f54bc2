"""What commands return. Results are data: only `report` turns them into text."""

from pathlib import Path

from pydantic import computed_field

from deploykit.core.checks import Check
from deploykit.core.choices import Precision
from deploykit.core.record import Record
from deploykit.gate.results import Parity, Verdict
from deploykit.onnxkit.audit import Int8Fusion
from deploykit.onnxkit.work import GraphSize
from deploykit.passes.prune.results import Pruning
from deploykit.passes.rewrite.results import Rewrites
from deploykit.targets.results import EngineLayer, HealthCheck

_LEAST_INT8_SPEEDUP = 1.1  # By judgement, a smaller gain does not make up for INT8's error. It only decides a hint.


class Result(Record):
    """What a command returns. One that checks nothing has passed once it has finished."""

    @computed_field  # type: ignore[prop-decorator]
    @property
    def passed(self) -> bool:
        return self._has_passed()

    def _has_passed(self) -> bool:
        return True


class CheckResult(Result):
    """What `check` returns. `subject` says what was compared with what."""

    subject: str
    parity: Parity
    notes: tuple[str, ...]
    layers: tuple[EngineLayer, ...] = ()
    unconfirmed: tuple[str, ...] = ()  # The pinned nodes whose precision the engine's inspector does not show.

    def _has_passed(self) -> bool:
        return self.parity.passed


class Inspection(Result):
    """What `inspect` returns."""

    source: str
    target: str
    rewrites: Rewrites
    before: GraphSize
    after: GraphSize
    unsupported: dict[str, list[str]]  # For each target, what it cannot run.
    dla_fallbacks: dict[str, list[str]]  # The modules that would run on the GPU, by reason.
    notes: tuple[str, ...]


class BuildResult(Result):
    """What `build` returns. An engine that failed is written beside the earlier one, and never over it."""

    engine: Path
    engine_bytes: int
    tensorrt: str  # The builder with its version, for any target. Users' scripts read it under this name.
    verdict: str
    log: Path  # The builder's own output.
    device: str = ""
    fusion: Int8Fusion | None = None
    layers: tuple[EngineLayer, ...] = ()
    checks: tuple[Check, ...] = ()  # These are for an engine that was not run. Otherwise they are in `parity`.
    unconfirmed: tuple[str, ...] = ()  # The pinned nodes whose precision the inspector does not show.
    parity: Parity | None = None
    notes: tuple[str, ...] = ()

    def _has_passed(self) -> bool:
        return self.verdict != Verdict.FAILED


class PredictResult(Result):
    """What `predict` returns."""

    folder: Path
    images: int
    objects: int | None  # It is None for a task that finds no objects.
    dropped: int | None = None  # The frames of a live source that were skipped, to keep up with it.
    reconnections: int = 0
    runtime: str
    notes: tuple[str, ...]


class PackageResult(Result):
    """What `package` returns."""

    folder: Path
    files: tuple[Path, ...]
    notes: tuple[str, ...]


class Latency(Record):
    """How long one step takes, in milliseconds."""

    median: float
    p99: float


class Speed(Record):
    precision: Precision
    runtime: str
    runs: int
    stages: dict[str, Latency]  # Preprocessing, inference, postprocessing, and their total.
    images_per_second: float


class ModuleTime(Record):
    """The time of the runtime's layers that came from one PyTorch module, under the runtime's profiler."""

    module: str
    milliseconds: float
    layers: int


class BenchResult(Result):
    """What `bench` returns."""

    frame: tuple[int, ...] | None  # The height and width of the frames, for a model that reads images.
    batch: int
    power_mode: str | None
    speed: Speed
    against: Speed | None
    modules: tuple[ModuleTime, ...] = ()  # With --profile, the slowest is first.
    notes: tuple[str, ...]

    @property
    def speedup(self) -> float | None:
        """How many times as fast the bundle's inference is as that in the other precision, if one was timed."""
        if self.against is None:
            return None
        return self.against.stages["inference"].median / self.speed.stages["inference"].median

    @property
    def int8_does_not_pay(self) -> bool:
        return (
            self.speed.precision is Precision.INT8 and self.speedup is not None and self.speedup < _LEAST_INT8_SPEEDUP
        )


class Diagnosis(Result):
    """What `doctor` returns."""

    findings: tuple[HealthCheck, ...]

    def _has_passed(self) -> bool:
        return not any(finding.blocks for finding in self.findings)


class ExportResult(Result):
    """What `export` returns. `before` and `after` describe the graph as traced and as exported."""

    source: str
    folder: Path  # The bundle, or after a failed gate the folder with the report.
    target: str
    precision: Precision
    float_precision: Precision  # That of the layers which are not INT8.
    rewrites: Rewrites
    pruning: Pruning | None = None
    before: GraphSize
    after: GraphSize
    int8_share: float  # The share of the multiply-adds that are INT8.
    conversions: int  # The number of places where a tensor passes between INT8 and float.
    pconvs_in_fp16: int
    parity: Parity
    notes: tuple[str, ...]
    plans_judged: int = 1  # Each plan that the gate refuses is followed by a safer one.
    engine: BuildResult | None = None  # An export on the device itself also builds the engine.
    next_step: str = ""  # The command to run next.

    def _has_passed(self) -> bool:
        return self.parity.passed and (self.engine is None or self.engine.passed)
