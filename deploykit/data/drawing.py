"""Seeded draws from a dataset: the images that calibrate, that steer the search, and that judge."""

import random
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import chain, zip_longest
from pathlib import Path

from deploykit.data.dataset import Dataset
from deploykit.data.yolo import first_class

CALIBRATION_IMAGES, SEARCH_IMAGES, JUDGE_IMAGES = 192, 128, 1000
_SPARE = 4  # Labels are read for this many candidates an image drawn, so a huge dataset costs no more.


@dataclass(frozen=True)
class Draw:
    calibrate: Sequence[str]
    search: Sequence[str]
    judge: Sequence[str]


def across_classes(dataset: Dataset, images: Sequence[str], count: int, seed: int) -> list[str]:
    """Up to `count` images, in an order whose every prefix covers the classes as evenly as it can."""
    by_class = defaultdict(list)
    for image in random.Random(seed).sample(images, min(len(images), count * _SPARE)):
        by_class[first_class(image) if dataset.has_boxes else Path(image).parent].append(image)
    return [image for image in chain.from_iterable(zip_longest(*by_class.values())) if image][:count]


def draw(dataset: Dataset, *, seed: int, hold_back: bool, avoiding: Collection[str] = ()) -> Draw:
    """Without a `val` split, `hold_back` keeps a third of the images for judging; otherwise all of them judge.

    `avoiding` holds images that judge elsewhere, and so may not calibrate.
    """
    train, val = dataset.train, dataset.val
    if not val or list(val) == list(train):
        val = train
        if hold_back and len(train) > 1:
            shuffled = random.Random(seed).sample(train, len(train))
            held = max(len(train) // 3, 1)
            val, train = shuffled[:held], shuffled[held:]
    pool = across_classes(dataset, train, CALIBRATION_IMAGES + SEARCH_IMAGES, seed)
    judged = {Path(image).resolve() for image in avoiding}
    pool = [image for image in pool if not judged or Path(image).resolve() not in judged] or pool
    # A plain sample, since balancing the classes would bias the score.
    judge = random.Random(seed).sample(val, min(len(val), JUDGE_IMAGES))
    return Draw(pool[:CALIBRATION_IMAGES], pool[::-1][:SEARCH_IMAGES], across_classes(dataset, judge, len(judge), seed))
