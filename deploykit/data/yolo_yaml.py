"""Reads a YOLO dataset from its `data.yaml`. The `download` key, which holds a script, is never read."""

import os
from collections.abc import Sequence
from functools import cache
from pathlib import Path, PureWindowsPath
from typing import Any

import numpy as np
import yaml

from deploykit.core.errors import DeploykitError
from deploykit.data.class_masks import IGNORED, ClassMasks, with_class_masks
from deploykit.data.dataset import Dataset, images_under, is_image, sparse_sample, text_lines
from deploykit.data.yolo_labels import YoloAnnotations, label_file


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
    roots = _possible_roots(file, _as_path(fields.get("path") or "."))
    train = _images_of_split(fields["train"], roots, file)
    val = _images_of_split(fields.get("val") or fields.get("validation"), roots, file)
    has_label_files = any(label_file(image).exists() for image in sparse_sample(val or train))
    dataset = Dataset(
        file,
        train,
        val,
        _class_names(fields, file),
        annotations=YoloAnnotations() if has_label_files else None,
        keypoint_sigmas=_keypoint_sigmas(fields, file),
    )
    return with_class_masks(dataset, _class_masks(fields, file))


def _as_path(written: object) -> Path:
    """Returns a path that may have been written on Windows, or from the home folder."""
    path = Path(str(written).strip().replace("\\", "/"))
    return path.expanduser() if path.parts[:1] == ("~",) else path


def _possible_roots(file: Path, declared: Path) -> list[Path]:
    """Returns the folders that the splits may be relative to, likeliest first. `declared` is the `path` entry."""
    if declared == Path():
        return [file.parent]
    # `path` often names a folder on the machine that trained the model, so the file's own folder is tried as well.
    roots = [file.parent / declared, declared, file.parent]
    # Ultralytics' own files count from a `datasets` folder beside the project.
    return roots + [parent / "datasets" / declared for parent in file.resolve().parents[:3]]


def _locate(written: Path, roots: Sequence[Path]) -> Path | None:
    """Returns the existing path that an entry most likely means, or None if there is none."""
    # Roboflow writes `../train/images` for a folder beside the file.
    parts = [part for part in written.parts if part != ".."]
    spellings = [written, Path(*parts)]
    if written.root or PureWindowsPath(written).drive:
        # A full path may be another machine's, so its tails are tried. A bare `images` would fit any split.
        tails = (parts[start:] for start in range(1, len(parts)))
        spellings += [Path(*tail) for tail in tails if tail != ["images"]]
    paths = (root / spelling for spelling in spellings for root in roots)
    return next((path for path in paths if path.exists()), None)


def _images_of_split(entry: Any, roots: list[Path], file: Path) -> list[str]:
    """Returns the images of a `train` or `val` entry, which names one source or a list of them."""
    if not entry:
        return []
    sources = entry if isinstance(entry, list) else [entry]
    images = []
    for source in sources:
        own_images = _images_at(_as_path(source), roots)
        if not own_images:
            raise DeploykitError(
                f"{file} names {source}, but there are no images at {roots[0] / _as_path(source)}.",
                "Correct that entry, or the `path` that it is relative to.",
            )
        images += own_images
    return images


def _images_at(written: Path, roots: list[Path]) -> list[str]:
    path = _locate(written, roots)
    if path is None:
        return []
    return images_under(path) if path.is_dir() else _images_listed_in(path, roots)


def _images_listed_in(file: Path, roots: list[Path]) -> list[str]:
    """Reads a text file with an image on each line."""

    # Only the folders are located, since a list may have a million images in a few of them.
    @cache
    def locate_folder(folder: str) -> str:
        return str(_locate(_as_path(folder), [file.parent, *roots]) or file.parent / folder)

    images = []
    for line in text_lines(file):
        folder, _, name = line.strip().replace("\\", "/").rpartition("/")
        if is_image(name):
            images.append(f"{locate_folder(folder)}{os.sep}{name}")
    return images


def _keypoint_sigmas(fields: dict[str, Any], file: Path) -> tuple[float, ...]:
    try:
        sigmas = np.array(fields.get("kpt_oks_sigmas") or (), float).ravel()
        if not (sigmas > 0).all():
            raise ValueError(sigmas)
    except (ValueError, TypeError) as error:
        raise DeploykitError(
            f"`kpt_oks_sigmas` in {file} is not valid.", "Give a list with a number above 0 for each keypoint."
        ) from error
    return tuple(sigmas.tolist())


def _class_masks(fields: dict[str, Any], file: Path) -> ClassMasks:
    try:
        pairs = (fields.get("label_mapping") or {}).items()
        renumbering = {int(value): IGNORED if label == "ignore_label" else int(label) for value, label in pairs}
        if min(renumbering.values(), default=0) < 0:
            raise ValueError(renumbering)
    except (ValueError, TypeError, AttributeError) as error:
        raise DeploykitError(
            f"`label_mapping` in {file} is not valid.", "Map each value in the masks to a class, or to `ignore_label`."
        ) from error
    return ClassMasks([("images", str(_as_path(fields.get("masks_dir") or "masks")))], renumbering)


def _class_names(fields: dict[str, Any], file: Path) -> tuple[str, ...]:
    names = fields.get("names")
    count = fields.get("nc")
    try:
        if isinstance(names, dict):
            names = [names[str(index)] for index in range(len(names))]
        if isinstance(names, str) and names.endswith((".names", ".txt")):  # Darknet lists them in a file, one a line.
            names = [line.strip() for line in text_lines(file.parent / _as_path(names)) if line.strip()]
        if not isinstance(names, list):
            names = [f"class_{index}" for index in range(int(count or 0))]
        if count and int(count) != len(names):
            raise ValueError(count)
    except (KeyError, ValueError, TypeError) as error:
        raise DeploykitError(
            f"The classes in {file} do not add up.", "Number `names` from 0 with no gaps, and make `nc` their count."
        ) from error
    return tuple(map(str, names))
