"""The three sets of images that an export reads."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from deploykit.core.errors import DeploykitError, counted, listing
from deploykit.core.options import TaskName
from deploykit.core.signature import Signature
from deploykit.data.batches import ImageSet
from deploykit.data.dataset import Dataset
from deploykit.data.drawing import draw
from deploykit.data.finding import open_dataset
from deploykit.pipeline.subject import require_same_classes


@dataclass(frozen=True)
class Images:
    calibrate: ImageSet
    search: ImageSet
    judge: ImageSet  # Read once, and chooses nothing.

    @property
    def unreadable(self) -> set[str]:
        return self.calibrate.unreadable | self.search.unreadable | self.judge.unreadable


def skipped(unreadable: Sequence[str]) -> list[str]:
    """A note, if there is any such image."""
    return [f"Skipped {counted(len(unreadable), 'unreadable image')}: {listing(unreadable, 3)}."] if unreadable else []


def image_set(dataset: Dataset, files: Sequence[str], signature: Signature, *, labelled: bool = True) -> ImageSet:
    if signature.preprocessing is None and not dataset.arrays:
        raise DeploykitError(
            f"Nothing says how the model wants the images in {dataset.location} prepared.",
            "Give --mean and --std (0 and 1 for pixels in 0..1), and --bgr or --resize if it was trained with them.",
        )
    has_labels = {
        TaskName.CLASSIFY: dataset.has_class_folders,
        TaskName.LANDMARKS: bool(dataset.points),
    }
    labelled = labelled and has_labels.get(signature.task, signature.task.finds_objects and dataset.has_boxes)
    if labelled and dataset.points:
        labels, outputs = next(iter(dataset.points.values())).size // 2, math.prod(signature.outputs[0].shape[1:]) // 2
        if labels != outputs:
            raise DeploykitError(
                f"The model has {outputs} points, but {dataset.location} has {labels}.",
                "Give --data the model's own dataset.",
            )
    elif labelled:
        require_same_classes(dataset, signature)
    return ImageSet(dataset, files, signature, labelled)


def choose_images(
    dataset: Dataset | None, calib: Path | None, signature: Signature, *, seed: int, int8: bool
) -> Images | None:
    other = open_dataset(calib) if calib else None
    if (main := dataset or other) is None:
        return None
    drawn = draw(main, seed=seed, hold_back=int8 and not (dataset and other))
    judge = image_set(main, drawn.judge, signature, labelled=dataset is not None)
    if dataset and other:
        drawn = draw(other, seed=seed, hold_back=False, avoiding=drawn.judge)
    calibrate, search = (
        image_set(other or main, files, signature, labelled=other is None) for files in (drawn.calibrate, drawn.search)
    )
    return Images(calibrate, search, judge)
