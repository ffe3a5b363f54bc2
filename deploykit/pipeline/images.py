"""The three sets of images that an export reads."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

from deploykit.core.errors import DeploykitError, counted, listing
from deploykit.core.options import DEFAULT_VAL_IMAGES, ImageCount, TaskName
from deploykit.core.signature import Signature
from deploykit.data import drawing
from deploykit.data.batches import ImageSet
from deploykit.data.dataset import Dataset
from deploykit.data.finding import open_dataset
from deploykit.pipeline.subject import require_same_classes


@dataclass(frozen=True)
class Images:
    calibrate: ImageSet
    search: ImageSet
    judge: ImageSet

    @property
    def unreadable(self) -> set[str]:
        return self.calibrate.unreadable | self.search.unreadable | self.judge.unreadable

    @property
    def calibrated(self) -> tuple[str, ...]:
        """The fingerprints of the images that an INT8 plan is fitted to, and that may therefore never judge it."""
        return tuple(map(drawing.fingerprint, dict.fromkeys([*self.calibrate.files, *self.search.files])))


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


def _to_judge(
    dataset: Dataset, images: Sequence[str], count: ImageCount | None, seed: int, calibrated: Collection[str] = ()
) -> list[str]:
    most = len(images) if count == "all" else count or DEFAULT_VAL_IMAGES
    return drawing.to_judge(dataset, images, most, seed, calibrated)


def images_to_check(
    dataset: Dataset, signature: Signature, *, seed: int, count: ImageCount | None, calibrated: Collection[str] = ()
) -> ImageSet:
    """Draws the images that judge a finished model, leaving out those that it was calibrated on."""
    val = drawing.split_of(dataset, seed, hold_back=False).val
    if not (judged := _to_judge(dataset, val, count, seed, frozenset(calibrated))):
        raise DeploykitError(
            f"The bundle was calibrated on every image in {dataset.location}, so they cannot judge it.",
            "Give --data other images, or a dataset with a val split.",
        )
    return image_set(dataset, judged, signature)


def choose_images(
    dataset: Dataset | None,
    calib: Path | None,
    signature: Signature,
    *,
    seed: int,
    int8: bool,
    count: ImageCount | None = None,
) -> Images | None:
    """Draws an export's images. For INT8, none of those that judge also calibrates."""
    other = open_dataset(calib) if calib else None
    if (main := dataset or other) is None:
        return None
    train, val = drawing.split_of(main, seed, hold_back=int8 and not (dataset and other))
    if dataset and other:
        train = drawing.split_of(other, seed, hold_back=False).train
    pool, judged = drawing.to_calibrate(other or main, train, seed), _to_judge(main, val, count, seed)
    if int8:
        pool, judged = _apart(pool, judged, seed)
    if not pool:
        raise DeploykitError(
            f"{main.location} has one image, and INT8 needs some to calibrate on and others to judge by.",
            "Give --data more images.",
        )
    calibrate, search = (
        image_set(other or main, files, signature, labelled=other is None)
        for files in (pool[: drawing.CALIBRATION_IMAGES], pool[::-1][: drawing.SEARCH_IMAGES])
    )
    return Images(calibrate, search, image_set(main, judged, signature, labelled=dataset is not None))


def _apart(pool: list[str], judged: list[str], seed: int) -> tuple[list[str], list[str]]:
    """Gives each image that is in both lists to the judge. If that is most of the pool, the two share them out."""
    names = {Path(image).name for image in pool} & {Path(image).name for image in judged}
    prints = {image: drawing.fingerprint(image) for image in (*pool, *judged) if Path(image).name in names}
    in_pool, in_judged = ({prints[image] for image in images if image in prints} for images in (pool, judged))
    shared = sorted(in_pool & in_judged)
    calibrating = set(drawing.with_a_third_held_back(shared, seed).train if len(shared) > len(pool) / 2 else ())
    judging = set(shared) - calibrating
    return (
        [image for image in pool if prints.get(image) not in judging],
        [image for image in judged if prints.get(image) not in calibrating],
    )
