"""Chooses the three sets of images that an export reads: to calibrate, to steer the search, and to judge."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

from deploykit.core.errors import DeploykitError, counted, listing
from deploykit.core.options import ImageCount
from deploykit.core.signature import Signature
from deploykit.data import sampling
from deploykit.data.batches import ImageSet, LabelReader
from deploykit.data.dataset import Dataset

DEFAULT_VAL_IMAGES = 1000  # Set by judgement. More images narrow the score's interval, but lengthen the export.


@dataclass(frozen=True)
class Images:
    calibrate: ImageSet  # These set the quantization parameters.
    search: ImageSet  # These decide which layers stay in floats.
    judge: ImageSet  # The gate scores the exported model on these.
    distil: ImageSet | None = None  # A pruned model learns from these. They include the first two sets.

    @property
    def unreadable(self) -> set[str]:
        return {file for images in (*self._fitted_to, self.judge) for file in images.unreadable}

    @property
    def _fitted_to(self) -> list[ImageSet]:
        return [self.calibrate, self.search, *([self.distil] if self.distil else [])]

    @cached_property
    def calibration_fingerprints(self) -> tuple[str, ...]:
        """The fingerprints of the images that the model is fitted to, and that may therefore never judge it."""
        files = dict.fromkeys(file for images in self._fitted_to for file in images.files)
        return tuple(sampling.fingerprint(file) for file in files)


def unreadable_notes(unreadable: Sequence[str]) -> list[str]:
    """Returns a note about these unreadable images, or no note if there are none."""
    if not unreadable:
        return []
    return [f"Skipped {counted(len(unreadable), 'unreadable image')}: {listing(unreadable, 3)}."]


def notes_on_reading(images: Images | ImageSet | None) -> list[str]:
    """Returns the note about those of these images that turned out to be unreadable, if there were any."""
    return unreadable_notes(sorted(images.unreadable)) if images else []


class LabelledModel(Protocol):
    """What drawing images needs to know about a model. A `Task` is one."""

    @property
    def signature(self) -> Signature: ...

    def label_reader(self, dataset: Dataset) -> LabelReader | None: ...


def images_to_check(
    dataset: Dataset,
    task: LabelledModel,
    *,
    seed: int,
    count: ImageCount | None,
    calibrated: Collection[str] = (),
    labelled: bool = True,
) -> ImageSet:
    """Draws the images that judge a finished model, leaving out those that it was calibrated on."""
    val = sampling.split_of(dataset, seed, hold_back=False).val
    judged = sampling.to_judge(dataset, val, _number_to_judge(count, val), seed, frozenset(calibrated))
    if not judged:
        raise DeploykitError(
            f"The bundle was calibrated on every image in {dataset.location}, so they cannot judge it.",
            "Give --data other images, or a dataset with a val split.",
        )
    return _image_set(dataset, judged, task, labelled=labelled)


def choose_images(
    dataset: Dataset | None,
    calib: Dataset | None,
    task: LabelledModel,
    *,
    seed: int,
    int8: bool,
    distils: bool = False,
    count: ImageCount | None = None,
    labelled: bool = True,
) -> Images | None:
    """Draws an export's images, or returns None if it has none. No image that judges also calibrates or distils.

    `dataset` (from --data) judges and `calib` calibrates. If only one of them is given, it does both.
    No labels are read unless `labelled` is true.
    """
    judging = dataset or calib
    if judging is None:
        return None
    calibrating = calib or judging
    is_fitted = int8 or distils
    if calibrating is judging:
        train, val = sampling.split_of(judging, seed, hold_back=is_fitted)
    else:
        train = sampling.split_of(calibrating, seed, hold_back=False).train
        val = sampling.split_of(judging, seed, hold_back=False).val

    pool = sampling.to_calibrate(calibrating, train, seed)
    judged = sampling.to_judge(judging, val, _number_to_judge(count, val), seed, calibrated=())
    if distils:
        pool = sampling.to_distil(pool, train, seed)
    if is_fitted:
        pool, judged = sampling.without_overlap(pool, judged, seed)
    if not pool:
        raise DeploykitError(
            f"{judging.location} has one image, and the model needs some to be fitted to and others to be judged by.",
            "Give --data more images.",
        )

    # The two sets come from opposite ends of the pool, so they overlap only if it is short.
    calibration_files = pool[: sampling.CALIBRATION_IMAGES]
    search_files = pool[::-1][: sampling.SEARCH_IMAGES]
    # Labels are read only from --data, since the images of --calib may be of other classes.
    return Images(
        calibrate=_image_set(calibrating, calibration_files, task, labelled=labelled and calib is None),
        search=_image_set(calibrating, search_files, task, labelled=labelled and calib is None),
        judge=_image_set(judging, judged, task, labelled=labelled and dataset is not None),
        distil=_image_set(calibrating, pool, task, labelled=False) if distils else None,
    )


def _number_to_judge(count: ImageCount | None, images: Sequence[str]) -> int:
    if count == "all":
        return len(images)
    return count or DEFAULT_VAL_IMAGES


def _image_set(dataset: Dataset, files: Sequence[str], task: LabelledModel, *, labelled: bool) -> ImageSet:
    signature = task.signature
    if signature.preprocessing is None and not dataset.arrays:
        raise DeploykitError(
            f"Nothing says how the model wants the images in {dataset.location} prepared.",
            "Give --mean and --std (0 and 1 for pixels in 0..1), and --bgr or --resize if it was trained with them.",
        )
    return ImageSet(dataset, files, signature, task.label_reader(dataset) if labelled else None)
