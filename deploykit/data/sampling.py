"""Makes seeded draws from a dataset: the images that calibrate, that steer the search, and that judge."""

import hashlib
import os
import random
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from itertools import chain, islice, zip_longest
from pathlib import Path
from typing import NamedTuple

from deploykit.data.dataset import Dataset, file_of, folder_of

# These are all set by judgement.
CALIBRATION_IMAGES = 192  # More would steady the ranges, but each one lengthens the calibration.
SEARCH_IMAGES = 128  # More would steady the search, but every plan that it tries is run on them.
_DISTILLATION_IMAGES = 10_000  # More would help only a long run, and the manifest lists each one.
# The classes are balanced within this many times the images drawn, however huge the dataset.
_LABELS_READ_PER_IMAGE = 4
_IMAGES_OF_EACH_CLASS = 10  # This is enough for the gate to tell that a class is lost, even among thousands.
_BYTES_HASHED = 2**20  # The start of a file tells it from others, and reading no more keeps large files cheap.


class Split(NamedTuple):
    train: Sequence[str]
    val: Sequence[str]


def split_of(dataset: Dataset, seed: int, *, hold_back: bool) -> Split:
    """Returns the dataset's own split, if it has one.

    Otherwise `hold_back` keeps a third of the images for judging, and without it all the images serve both purposes.
    """
    if dataset.val and list(dataset.val) != list(dataset.train):
        return Split(dataset.train, dataset.val)
    if hold_back:
        return _with_a_third_held_back(dataset.train, seed)
    return Split(dataset.train, dataset.train)


def _with_a_third_held_back(images: Sequence[str], seed: int) -> Split:
    shuffled = random.Random(seed).sample(images, len(images))
    held_back = max(len(images) // 3, 1)
    return Split(train=shuffled[held_back:], val=shuffled[:held_back])


def _classes_of(dataset: Dataset, image: str) -> list[str]:
    """Returns the classes of an image's labels. An image that has no boxes is classed by its folder."""
    return dataset.annotations.classes_in(image) if dataset.annotations else [folder_of(image)]


def to_calibrate(dataset: Dataset, images: Sequence[str], seed: int) -> list[str]:
    """Draws the images for calibration and search, in an order whose every prefix covers the classes evenly."""
    count = CALIBRATION_IMAGES + SEARCH_IMAGES
    considered = random.Random(seed).sample(images, min(len(images), count * _LABELS_READ_PER_IMAGE))
    by_first_class = defaultdict(list)
    for image in considered:
        classes = _classes_of(dataset, image)
        first_class = classes[0] if classes else None
        by_first_class[first_class].append(image)
    in_turns = chain.from_iterable(zip_longest(*by_first_class.values()))
    return [image for image in in_turns if image][:count]


def to_distil(first: Sequence[str], images: Sequence[str], seed: int) -> list[str]:
    """Draws the images for distillation, which start with those in `first`."""
    more = random.Random(seed).sample(images, min(len(images), _DISTILLATION_IMAGES))
    return list(dict.fromkeys([*first, *more]))[:_DISTILLATION_IMAGES]


def to_judge(dataset: Dataset, images: Sequence[str], count: int, seed: int, calibrated: Collection[str]) -> list[str]:
    """Draws a random sample, in which rare classes are topped up. `calibrated` holds fingerprints to leave out."""
    order = random.Random(seed).sample(images, len(images))
    if count < len(images) and (dataset.annotations or dataset.has_class_folders):
        order = list(dict.fromkeys([*_some_of_each_class(dataset, order, count), *order]))
    unseen = (image for image in order if not calibrated or fingerprint(image) not in calibrated)
    return list(islice(unseen, count))


def _some_of_each_class(dataset: Dataset, images: Sequence[str], count: int) -> Iterator[str]:
    """Yields the first few images of each class, in turns.

    Those of a common class would be in the sample anyway, so only the rare classes gain weight in the score.
    """
    class_count = len(dataset.names)
    even_share = count // max(class_count, 1)
    quota = min(max(even_share, 1), _IMAGES_OF_EACH_CLASS)
    taken: Counter[str] = Counter()
    turns: list[list[str]] = [[] for _ in range(quota)]
    for image in images:
        classes = set(_classes_of(dataset, image))
        turn = min((taken[name] for name in classes), default=quota)
        if turn >= quota:
            continue
        turns[turn].append(image)
        taken.update(classes)
        has_every_class = 0 < class_count <= len(taken)
        if has_every_class and min(taken.values()) >= quota:
            break
    return chain.from_iterable(turns)


def without_overlap(pool: list[str], judged: list[str], seed: int) -> tuple[list[str], list[str]]:
    """Returns the calibration pool and the judged images, with no image in both.

    An image that was in both goes to the judge. If that is most of the pool, the two share those images out.
    """
    # A fingerprint reads the file, so it is taken only where the name is on both sides.
    shared_names = {Path(image).name for image in pool} & {Path(image).name for image in judged}
    fingerprints = {image: fingerprint(image) for image in (*pool, *judged) if Path(image).name in shared_names}
    in_pool = {fingerprints[image] for image in pool if image in fingerprints}
    in_judged = {fingerprints[image] for image in judged if image in fingerprints}
    shared = sorted(in_pool & in_judged)

    calibrating: set[str] = set()
    if len(shared) > len(pool) / 2:
        calibrating = set(_with_a_third_held_back(shared, seed).train)
    judging = set(shared) - calibrating
    return (
        [image for image in pool if fingerprints.get(image) not in judging],
        [image for image in judged if fingerprints.get(image) not in calibrating],
    )


def fingerprint(item: str) -> str:
    """Identifies an image by its name and content, so that it is known again in a copy of its folder.

    An item that is a frame, a face or a row of some file is identified by its name and that file's size.
    """
    path = Path(item)
    digest = hashlib.sha256(os.fsencode(path.name))
    if path.is_file():
        with suppress(OSError), path.open("rb") as file:  # An unreadable image is reported when it is read.
            digest.update(file.read(_BYTES_HASHED))
    elif file_of(item).is_file():
        digest.update(str(file_of(item).stat().st_size).encode())
    return digest.hexdigest()[:16]
