"""What the caller, or a bundle's manifest, asks of a model. The graph under test has no say in it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from deploykit.core.choices import Precision
from deploykit.core.errors import DeploykitError
from deploykit.data.batches import ImageSet
from deploykit.data.dataset import Dataset
from deploykit.data.image_sets import images_to_check
from deploykit.gate import limits
from deploykit.gate.options import GateOptions, ParityOptions
from deploykit.tasks.base import Task


class RecordedScore(NamedTuple):
    """The score that a checkpoint records from its training, in points."""

    score: float
    comparable: bool  # Whether the gate scores the same dataset, at the same size.


@dataclass(frozen=True)
class Policy:
    """The choice of limits for one comparison."""

    precision: Precision  # The limits of this precision apply.
    max_drop: float | None = None  # If it is None, the task's default applies.
    min_score: float | None = None
    atol: float | None = None
    rtol: float | None = None
    recorded: RecordedScore | None = None
    needs_labels: bool = False  # Nothing may pass unless the accuracy has been measured.
    has_own_metric: bool = False  # The user's function gives the score, in place of any labels.
    margin: float = 1  # It multiplies the limits on agreement, so a value below 1 tightens them.
    pruned: bool = False  # The model has lost channels that the reference has, so it is close to it and never equal.

    @classmethod
    def for_export(cls, precision: Precision, options: GateOptions, recorded: RecordedScore | None) -> "Policy":
        asks_for_accuracy = options.max_drop is not None or options.min_score is not None
        return cls(
            precision,
            options.max_drop,
            options.min_score,
            recorded=recorded,
            needs_labels=asks_for_accuracy,
            has_own_metric=options.metric is not None,
        )

    @classmethod
    def for_check(cls, precision: Precision, options: ParityOptions, recorded: RecordedScore | None) -> "Policy":
        return replace(cls.for_export(precision, options, recorded), atol=options.atol, rtol=options.rtol)

    @classmethod
    def for_bare_file(
        cls, found: Precision, options: ParityOptions, recorded: RecordedScore | None, *, has_labels: bool
    ) -> "Policy":
        """Returns the policy for a file that has no manifest.

        The file gets the limits of the precision `found` in it only if the user expects that, or if a score judges it.
        """
        if options.precision:
            # A file of a higher precision than expected keeps the stricter limits of its own.
            higher = options.precision if is_lower(found, than=options.precision) else found
            return cls.for_check(higher, options, recorded)
        if (has_labels or options.metric) and found is not Precision.FP32:
            return replace(cls.for_check(found, options, recorded), needs_labels=True)
        return cls.for_check(Precision.FP32, options, recorded)

    @property
    def has_tolerance(self) -> bool:
        """Whether --atol or --rtol holds each value to a tolerance, in place of the usual numeric limits."""
        return self.atol is not None or self.rtol is not None

    @property
    def is_approximate(self) -> bool:
        """Whether the model was fitted to real images, so that only such images can judge it."""
        return self.pruned or self.precision is Precision.INT8

    def for_pruning(self, task: Task, judging: ImageSet | None) -> "Policy":
        """Returns the policy for a pruned model, or raises if these images could not judge one."""
        if not task.metrics and not self.has_own_metric:
            raise DeploykitError(
                f"--speedup needs a score to be judged by, and the task `{task.signature.task}` has none.",
                "Give your own with --metric, name a task with --task, or drop --speedup.",
            )
        if not task.signature.takes_images or all(map(task.is_discrete, task.signature.parts)):
            raise DeploykitError(
                "--speedup distils a model on images, so it needs one image input, and an output that is no argmax.",
                "Export the scores in place of any argmax, or drop --speedup.",
            )
        needs_labels = not (task.agreement_bounds_score or self.has_own_metric)
        if judging is None or (needs_labels and not judging.labelled):
            kind = "labelled images" if needs_labels else "images"
            raise DeploykitError(
                f"--speedup changes what the model computes, so it needs {kind} to be judged on, and there are none.",
                "Name the dataset that the model was trained on with --data, or drop --speedup.",
            )
        return replace(self, pruned=True, needs_labels=self.needs_labels or needs_labels)

    def unpruned(self) -> "Policy":
        """Returns the policy that holds a pruned model to its own float graph."""
        return replace(self, pruned=False)

    def budget(self, task: str) -> float:
        """Returns the largest accuracy loss allowed, in points."""
        return limits.default_max_drop(task) if self.max_drop is None else self.max_drop

    def agreement_factor(self, task: str) -> float:
        """Returns what the limits on agreement are multiplied by.

        Those limits stand in for the default budget, so a larger budget widens them in proportion.
        """
        times_the_default = self.budget(task) / limits.default_max_drop(task)
        return self.margin * max(times_the_default, 1)


def is_lower(precision: Precision, *, than: Precision) -> bool:
    """Returns whether a precision is lower than another, as INT8 is lower than FP16."""
    highest_first = list(Precision)
    return highest_first.index(precision) > highest_first.index(than)


def require_effect(options: GateOptions, task: Task, judging: ImageSet | None) -> None:
    """Refuses an option that nothing would be held to, since its user would think that it had been."""
    for flag, value in (("--max-drop", options.max_drop), ("--min-score", options.min_score)):
        if value is None or options.metric:
            continue
        if not task.metrics:
            raise DeploykitError(
                f"{flag} needs a score, and the task `{task.signature.task}` has none.",
                f"Give your own with --metric, name a task with --task, or drop {flag}.",
            )
        if judging is None or not judging.labelled:
            raise DeploykitError(
                f"{flag} needs labelled images, and there are none.",
                f"Name a labelled dataset with --data, or drop {flag}.",
            )
    if options.val_images and judging is None:
        raise DeploykitError("--val-images draws from a dataset, and there is none.", "Name one with --data.")


def images_for_check(
    dataset: Dataset | None, task: Task, options: GateOptions, calibrated_on: Sequence[str] = ()
) -> ImageSet | None:
    """Draws the images that judge an exported model, and refuses any option that they cannot give effect to."""
    images = None
    if dataset:
        images = images_to_check(
            dataset,
            task,
            seed=options.seed,
            count=options.val_images,
            calibrated=calibrated_on,
            labelled=options.metric is None,
        )
    require_effect(options, task, images)
    return images
