"""YOLO datasets: `data.yaml` and its label files. The `download` key is never read."""

import os
from collections.abc import Sequence
from functools import cache
from pathlib import Path, PureWindowsPath
from typing import Any

import numpy as np
import yaml

from deploykit.core.errors import DeploykitError
from deploykit.core.record import Array
from deploykit.data.dataset import Dataset, images_under, is_image, text_lines

_LOOKED_AT = 500  # A dataset with no label file for any of so many images has none.


def read_yaml(file: Path) -> Dataset:
    try:
        # Every scalar stays text: a class may be called `no`, `null` or `010`.
        fields = yaml.load(file.read_bytes(), yaml.BaseLoader)
    except yaml.YAMLError as error:
        raise DeploykitError(f"{file} is not valid YAML: {error}", "Correct it, and save it as UTF-8.") from error
    if not isinstance(fields, dict) or not fields.get("train"):
        raise DeploykitError(
            f"{file} has no `train` entry.", "Add `train:` and `val:`, each naming a folder of images."
        )
    # `path` often names a folder on the machine that trained the model, so the file's own folder is tried as well.
    declared = _portable(fields.get("path") or ".")
    roots = [file.parent / declared, *([declared] if declared != Path() else []), file.parent]
    # Ultralytics' own files count from a `datasets` folder beside the project.
    roots += [folder / "datasets" / declared for folder in file.resolve().parents[:3] if declared != Path()]
    train, val = (
        _split(entry, roots, file) for entry in (fields["train"], fields.get("val") or fields.get("validation"))
    )
    judged = val or train
    labelled = any(label_file(image).exists() for image in judged[:: len(judged) // _LOOKED_AT + 1])
    return Dataset(file, train, val, _names(fields, file), has_boxes=labelled)


def _portable(path: object) -> Path:
    written = Path(str(path).strip().replace("\\", "/"))
    return written.expanduser() if written.parts[:1] == ("~",) else written


def _located(written: Path, roots: Sequence[Path]) -> Path | None:
    """Roboflow writes `../train/images` for a folder beside the file, and a full path may be another machine's."""
    parts = [part for part in written.parts if part != ".."]
    spellings = [written, Path(*parts)]
    if written.root or PureWindowsPath(written).drive:  # Its ends, but no end so short that it fits any split.
        spellings += [Path(*parts[start:]) for start in range(1, len(parts)) if parts[start:] != ["images"]]
    return next((root / path for path in spellings for root in roots if (root / path).exists()), None)


def _split(entry: Any, roots: list[Path], file: Path) -> list[str]:
    images = []
    for item in entry if isinstance(entry, list) else [entry] if entry else []:
        found = _located(_portable(item), roots)
        listed = [] if found is None else images_under(found) if found.is_dir() else _listed_in(found, roots)
        if not listed:
            raise DeploykitError(
                f"{file} names {item}, but there are no images at {roots[0] / _portable(item)}.",
                "Correct that entry, or the `path` that it is relative to.",
            )
        images += listed
    return images


def _listed_in(file: Path, roots: list[Path]) -> list[str]:
    """Only folders are looked for, since a list may have a million images in a few of them."""

    @cache
    def located(folder: str) -> str:
        return str(_located(_portable(folder), [file.parent, *roots]) or file.parent / folder)

    lines = (line.strip().replace("\\", "/").rpartition("/") for line in text_lines(file))
    return [f"{located(folder)}{os.sep}{name}" for folder, _, name in lines if is_image(name)]


def _names(fields: dict[str, Any], file: Path) -> tuple[str, ...]:
    names, count = fields.get("names"), fields.get("nc")
    try:
        if isinstance(names, dict):
            names = [names[str(index)] for index in range(len(names))]
        if isinstance(names, str) and names.endswith((".names", ".txt")):  # Darknet's form: a file, a name a line.
            names = [line.strip() for line in text_lines(file.parent / _portable(names)) if line.strip()]
        if not isinstance(names, list):
            names = [f"class_{index}" for index in range(int(count or 0))]
        if count and int(count) != len(names):
            raise ValueError(count)
    except (KeyError, ValueError, TypeError) as error:
        raise DeploykitError(
            f"The classes in {file} do not add up.", "Number `names` from 0 with no gaps, and make `nc` their count."
        ) from error
    return tuple(map(str, names))


def label_file(image: str) -> Path:
    before, found, after = f"{Path(image).absolute()}".rpartition(f"{os.sep}images{os.sep}")
    return (Path(before or os.sep, "labels", after) if found else Path(image)).with_suffix(".txt")


def classes_in(image: str) -> list[str]:
    """Returns the class of each of an image's labels. It is left as text, so that every kind of label will do."""
    file = label_file(image)
    return [line.split()[0] for line in text_lines(file) if line.strip()] if file.exists() else []


def read_boxes(image: str, *, then_keypoints: bool = False) -> Array:
    """Rows of class, x1, y1, x2, y2, as fractions of the image. A polygon gives the box around it."""
    file, rows = label_file(image), []
    for number, line in enumerate(text_lines(file) if file.exists() else [], 1):
        if not line.strip():
            continue
        try:
            label, *numbers = map(float, line.split())
            points = np.reshape(numbers[:4] if then_keypoints else numbers, (-1, 2))
            if len(points) < 2 or label < 0 or not label.is_integer() or not np.abs(points).max() < 1.5:
                raise ValueError(line)
        except ValueError as error:
            raise DeploykitError(
                f"Line {number} of {file} is not a YOLO label: {line.strip()!r}.",
                "Write `class x y width height`, with spaces between, as fractions of the image.",
            ) from error
        if len(points) == 2:
            points = np.array([points[0] - points[1] / 2, points[0] + points[1] / 2])
        rows.append([label, *points.min(0), *points.max(0)])
    return np.reshape(rows, (-1, 5))
