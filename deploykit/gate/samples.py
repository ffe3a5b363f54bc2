"""The inputs that a gate runs, each with the reference's outputs, and the few that a bundle keeps as its samples."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from deploykit.core.errors import DeploykitError
from deploykit.core.progress import Progress
from deploykit.core.record import Tensors
from deploykit.core.runtime import Runner
from deploykit.core.signature import Signature
from deploykit.data.batches import Batch, ImageSet
from deploykit.data.probes import blank_frames, probes
from deploykit.gate.policy import RecordedScore
from deploykit.tasks.base import Task

# These are set by judgement. More samples show more faults in a build, but make the bundle larger and its check slower.
# A bundle keeps as many images as there are classes, within these two bounds.
_FEWEST_IMAGES = 12
_MOST_IMAGES = 32
# It keeps fewer if their inputs and outputs would take more bytes than this.
_MOST_BYTES = 40e6
# It keeps this many however large they are.
_IMAGES_AT_ANY_SIZE = 4


@dataclass(frozen=True)
class Expected:
    """One case: a batch, and the reference's outputs for it. With no outputs, the candidate's need only be finite."""

    batch: Batch
    outputs: Tensors


@dataclass(frozen=True)
class Reference:
    """The user's model, which every graph is compared with."""

    run: Runner
    traced_model: ir.Model  # It stands for the model where inner tensors are needed.
    has_own_reference: bool  # If this is false, `run` runs `traced_model` itself.
    frozen_branches: Sequence[str]  # The lines of code where the trace kept one outcome of a test on values.
    recorded: RecordedScore | None


def expected(reference: Runner, batches: Iterable[Batch]) -> Iterator[Expected]:
    """Runs the reference on each batch, as the cases are asked for."""
    return (Expected(batch, reference(batch.feeds)) for batch in batches)


def on_images(reference: Runner, images: ImageSet | None, progress: Progress) -> Iterator[Expected]:
    """Runs the reference on each batch of the images that judge, if there are any."""
    batches = progress.track(images, "Checking parity", len(images)) if images else ()
    return expected(reference, batches)


def made_up(reference: Runner, signature: Signature, seed: int) -> list[Expected]:
    """Returns the cases that need no images: the probes, and then the blank frames on which the reference is finite.

    A blank frame is not compared by value, since a normalization that finds no variance magnifies any rounding.
    """
    blanks = [Expected(case.batch, {}) for case in where_defined(reference, blank_frames(signature))]
    return [*expected(reference, probes(signature, seed)), *blanks]


def where_defined(reference: Runner, batches: Iterable[Batch]) -> Iterator[Expected]:
    """Yields a case for each batch that the reference accepts and gives finite outputs for."""
    for batch in batches:
        try:
            outputs = reference(batch.feeds)
        except DeploykitError:
            continue
        if all(np.isfinite(values).all() for values in outputs.values()):
            yield Expected(batch, outputs)


def run_again(reference: Runner, samples: Iterable[Expected]) -> list[Expected]:
    """Returns the same samples, with another reference's outputs."""
    return [Expected(sample.batch, reference(sample.batch.feeds)) if sample.outputs else sample for sample in samples]


def example_of(samples: Iterable[Expected]) -> Tensors:
    """Returns the inputs of one sample, which holds real images if any does."""
    return max(samples, key=lambda sample: sample.batch.images).batch.feeds


class _ImageSample(NamedTuple):
    case: Expected
    classes: set[int]  # The reference finds these in it.


class SampleChooser:
    """Chooses a bundle's samples: every made-up input, and the images that best cover the classes."""

    def __init__(self, task: Task) -> None:
        self._task = task
        self._made_up: list[Expected] = []
        self._images: list[_ImageSample] = []

    def watching(self, cases: Iterable[Expected]) -> Iterator[Expected]:
        """Yields the cases unchanged, and chooses among them as they pass, so that they need not all be in memory."""
        for case in cases:
            if case.batch.images:
                self._consider(case)
            else:
                self._made_up.append(case)
            yield case

    @property
    def samples(self) -> list[Expected]:
        """The choice among the cases that have passed through `watching` so far."""
        return [*self._made_up, *(sample.case for sample in self._images)]

    def _consider(self, case: Expected) -> None:
        """Adds a batch of images to the samples, and drops the least useful one if there are then too many."""
        without_labels = Expected(Batch(case.batch.feeds, case.batch.images), case.outputs)
        self._images.append(_ImageSample(without_labels, self._task.classes_found(case.outputs)))
        if len(self._images) > self._batches_to_keep(case):
            del self._images[self._least_useful()]

    def _least_useful(self) -> int:
        """Returns the index of the sample whose classes the others show best. Among equals, it is the latest."""
        times_shown = Counter(label for sample in self._images for label in sample.classes)
        # The inverse square makes a class's only sample worth much more than one of several.
        worth = [sum(times_shown[label] ** -2 for label in sample.classes) for sample in self._images]
        latest_first = reversed(range(len(worth)))
        return min(latest_first, key=lambda index: worth[index])

    def _batches_to_keep(self, case: Expected) -> int:
        """Returns how many batches like this one a bundle keeps."""
        signature = self._task.signature
        batch_size = signature.inputs[0].shape[0]
        batch_bytes = sum(array.nbytes for array in (*case.batch.feeds.values(), *case.outputs.values()))
        images_wanted = min(max(len(signature.names), _FEWEST_IMAGES), _MOST_IMAGES)
        wanted = math.ceil(images_wanted / batch_size)
        affordable = int(_MOST_BYTES // batch_bytes)
        fewest = math.ceil(_IMAGES_AT_ANY_SIZE / batch_size)
        return max(min(wanted, affordable), fewest)
