"""What the gate reports."""

import math

from pydantic import Field

from deploykit.core.checks import Check
from deploykit.core.choices import Choice, Precision
from deploykit.core.record import Record
from deploykit.tasks.measures import DetectionChanges


class Verdict(Choice):
    """The verdicts that name no runtime. Any other reads "verified on" and then the runtime's name."""

    FAILED = "failed"
    NUMERIC_ONLY = "numeric only"
    SIMULATED = "simulated on the CPU"
    ON_DEVICE = "verified on the device"
    BUILT = "built, not run"


class EvidenceKind(Choice):
    """The strongest evidence that a result rests on."""

    LABELS = "labels"  # Predictions were scored against labels, or by the user's own metric.
    AGREEMENT = "agreement"  # Predictions were compared with the reference's.
    NUMBERS = "numbers"  # Only the output tensors were compared.


class Place(Choice):
    """Where the model under test ran."""

    SIMULATION = "simulation"
    RUNTIME = "runtime"
    DEVICE = "device"


class ScorePair(Record):
    """The reference's score and the exported model's, in points. A bundle's manifest records these."""

    metric: str
    part: str = ""  # It is empty for the main score.
    lower_is_better: bool = False
    is_own_metric: bool = False
    images: int  # For the user's own metric, this counts the samples that it ran.
    reference: float
    exported: float

    def points_worse(self, score: float, *, than: float) -> float:
        return score - than if self.lower_is_better else than - score

    @property
    def loss(self) -> float:
        """The points by which the exported model is worse than the reference. A gain is negative."""
        if not math.isfinite(self.exported):
            return math.inf
        return round(self.points_worse(self.exported, than=self.reference), 9)  # So one in a hundred is exactly 1.

    def id_of(self, measure: str) -> str:
        return f"{measure}.{self.part}" if self.part else measure


class Accuracy(ScorePair):
    """A pair of scores, with all that a result reports about it."""

    protocol: str
    max_drop: float
    drop_interval: tuple[float, float] | None = None  # The 95% interval on the loss, from a paired bootstrap.
    by_class: list[tuple[str, float, float]] = Field(default_factory=list)  # Each class's name, and its two scores.
    calls: int | None = None  # How often the user's own metric was called.
    images_to_settle: int | None = None  # About how many more would bring the whole interval inside the budget.


class Divergence(Record):
    """The first module whose output departs from the reference's.

    The errors are the relative RMS errors going into it and coming out of it. Both are None if it failed to run.
    """

    module: str
    error_before: float | None
    error_after: float | None


class LayerError(Record):
    """One of the INT8 layers that add the most error."""

    module: str
    error: float
    meaning: str  # These words follow `error`, shown as a percentage, and say what it is a share of.


class Parity(Record):
    """The outcome of one run of the gate. `passed`, `evidence` and `place` are three separate facts."""

    passed: bool
    evidence: EvidenceKind
    place: Place
    verdict: str  # It sums up those three facts in a few words.
    precision: Precision  # The limits of this precision were applied.
    runtime: str
    images: int
    checks: tuple[Check, ...]
    agreement: dict[str, float]  # How far the two models' predictions differ.
    detections: DetectionChanges | None = None
    accuracy: Accuracy | None  # This is the main score.
    part_accuracy: tuple[Accuracy, ...] = ()  # These are the scores of any masks, keypoints or angles.
    unscored: tuple[str, ...] = ()  # The metrics that the labels give nothing for.
    divergence: Divergence | None
    worst_layers: tuple[LayerError, ...]

    @property
    def scores(self) -> tuple[Accuracy, ...]:
        """All the scores, the main one first."""
        return (self.accuracy, *self.part_accuracy) if self.accuracy else ()
