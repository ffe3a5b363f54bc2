"""What the caller, or a bundle's manifest, asks of a model. The graph under test has no say in it."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from deploykit.core.errors import DeploykitError
from deploykit.core.options import CheckOptions, GateOptions, Precision, TaskName
from deploykit.gate import limits


class Recorded(NamedTuple):
    """The score that a checkpoint records from its training, in points."""

    score: float
    comparable: bool  # Whether the gate scores the same dataset, at the same size.


@dataclass(frozen=True)
class Policy:
    precision: Precision
    max_drop: float | None = None  # None for the task's own.
    min_score: float | None = None
    atol: float | None = None
    rtol: float | None = None
    recorded: Recorded | None = None
    needs_labels: bool = False  # Nothing may pass unless the accuracy has been measured.
    margin: float = 1  # Below 1, it narrows the limits on agreement.

    @classmethod
    def of(cls, precision: Precision, options: GateOptions, recorded: Recorded | None = None) -> "Policy":
        stated = options.max_drop is not None or options.min_score is not None
        atol, rtol = (options.atol, options.rtol) if isinstance(options, CheckOptions) else (None, None)
        return cls(precision, options.max_drop, options.min_score, atol, rtol, recorded, needs_labels=stated)

    @classmethod
    def for_bare_file(
        cls, found: Precision, options: CheckOptions, recorded: Recorded | None, *, has_labels: bool
    ) -> "Policy":
        """A file gets the limits of the precision `found` in it only if that is expected, or if labels judge it."""
        if options.precision:  # A file that is finer than expected keeps the stricter limits of its own precision.
            return cls.of(min(found, options.precision, key=list(Precision).index), options, recorded)
        if has_labels and found is not Precision.FP32:
            return replace(cls.of(found, options, recorded), needs_labels=True)
        return cls.of(Precision.FP32, options, recorded)

    @property
    def elementwise(self) -> bool:
        return self.atol is not None or self.rtol is not None

    def budget(self, task: TaskName) -> float:
        return limits.default_max_drop(task) if self.max_drop is None else self.max_drop

    def widening(self, task: TaskName) -> float:
        """The limits on agreement stand in for the default budget, so a larger budget widens them in proportion."""
        return self.margin * max(self.budget(task) / limits.default_max_drop(task), 1)


def require_effect(options: GateOptions, task: TaskName, *, has_images: bool, has_labels: bool) -> None:
    """Refuses an option that nothing would be held to, since its user would think that it had been."""
    for flag, value in (("--max-drop", options.max_drop), ("--min-score", options.min_score)):
        if value is not None and task is TaskName.TENSORS:
            raise DeploykitError(
                f"{flag} needs a score, and the task `tensors` has none.", f"Drop {flag}, or name a task with --task."
            )
        if value is not None and not has_labels:
            raise DeploykitError(
                f"{flag} needs labelled images, and there are none.",
                f"Name a labelled dataset with --data, or drop {flag}.",
            )
    if options.val_images and not has_images:
        raise DeploykitError("--val-images draws from a dataset, and there is none.", "Name one with --data.")
