"""Faces with landmarks, in WFLW's list format: x and y of each point, a box, six attributes, and the image's name."""

import re
from contextlib import suppress
from pathlib import Path

import numpy as np

from deploykit.core.errors import DeploykitError
from deploykit.core.record import Array
from deploykit.data.dataset import Dataset, text_lines
from deploykit.data.preprocess import face_crop, face_square, read_image

_POINT_COUNTS, _OTHER_NUMBERS = (98, 68), 10


def read_list(file: Path) -> Dataset:
    """A `test` list with a `train` list beside it calibrates on that one."""
    sibling = file.with_name(file.name.replace("test", "train"))
    val, train = _faces(file), _faces(sibling) if sibling != file and sibling.is_file() else {}
    faces = val | train

    def read_face(item: str) -> Array | None:
        image, points = faces[item]
        return None if (pixels := read_image(image)) is None else face_crop(pixels, points)[0]

    points = {item: (each - face_square(each)[0]) / face_square(each)[1] for item, (_, each) in faces.items()}
    return Dataset(file, list(train or val), list(val) if train else (), points=points, read=read_face)


def _faces(file: Path) -> dict[str, tuple[str, Array]]:
    nearby = file.resolve().parents[:3]
    root = next((folder / "WFLW_images" for folder in nearby if (folder / "WFLW_images").is_dir()), file.parent)
    faces = {}
    for number, line in enumerate(text_lines(file), 1):
        if line.strip():
            points, name = _parse(line, f"Line {number} of {file}")
            image = str(root / name.replace("\\", "/"))
            faces[f"{image}#{file.stem}:{number}"] = image, points
    if not faces:
        raise DeploykitError(f"{file} lists no faces.", "Give one of WFLW's annotation lists.")
    return faces


def _parse(line: str, where: str) -> tuple[Array, str]:
    numbers = re.match(r"(?:\s*[-+]?[\d.]+(?:[eE][-+]?\d+)?(?=\s))*", line)
    words, name = numbers[0].split() if numbers else [], line[numbers.end() if numbers else 0 :].strip()
    if name and len(words) - _OTHER_NUMBERS in [2 * count for count in _POINT_COUNTS]:
        with suppress(ValueError):
            return np.array(words[:-_OTHER_NUMBERS], float).reshape(-1, 2), name
    raise DeploykitError(
        f"{where} is not in WFLW's format.",
        "Write x and y of 98 or 68 points, a box, six attributes, then the image's name.",
    )
