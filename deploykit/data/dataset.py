"""A dataset is two lists of image files. Nothing is opened until it is drawn."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from deploykit.core.errors import DeploykitError
from deploykit.core.record import Array, Tensors
from deploykit.data.preprocess import read_image

IMAGE_SUFFIXES = frozenset({".bmp", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"})
_SPLIT_NAMES = (("train",), ("val", "valid", "validation", "test"))


@dataclass(frozen=True)
class Dataset:
    location: Path
    train: Sequence[str]
    val: Sequence[str] = ()
    names: tuple[str, ...] = ()
    has_boxes: bool = False  # Each image has a YOLO label file, or else is background.
    has_class_folders: bool = False  # Each image lies in a folder named after its class.
    points: Mapping[str, Array] = field(default_factory=dict)  # The landmarks of each, as fractions of it.
    arrays: Tensors = field(default_factory=dict)  # In place of images. Each item then ends in its row.
    read: Callable[[str], Array | None] = read_image  # An item may also be a face in an image, or a frame.


def text_lines(file: Path) -> list[str]:
    try:
        return file.read_text(encoding="utf-8-sig").splitlines()
    except UnicodeDecodeError as error:
        raise DeploykitError(f"{file} is not UTF-8 text.", "Save it again as UTF-8.") from error


def is_image(name: str) -> bool:
    return not name.startswith(".") and name[name.rfind(".") :].lower() in IMAGE_SUFFIXES


def images_under(folder: Path) -> list[str]:
    found = []
    for root, folders, files in os.walk(folder, followlinks=True):
        folders[:] = [name for name in folders if not name.startswith(".")]
        found += [f"{root}{os.sep}{name}" for name in files if is_image(name)]
    return sorted(found)


def read_folder(root: Path) -> Dataset:
    """Images, or class folders of images, optionally under `train` and `val`."""
    splits = [next((root / name for name in names if (root / name).is_dir()), None) for names in _SPLIT_NAMES]
    folders = [split for split in splits if split] or [root]
    train, *val = (images_under(folder) for folder in folders)
    if not train:
        raise DeploykitError(
            f"There are no images in {folders[0]}.", f"Name a folder with {', '.join(sorted(IMAGE_SUFFIXES))} files."
        )
    parents = {Path(parent) for parent in {image.rpartition(os.sep)[0] for split in (train, *val) for image in split}}
    names = tuple(sorted({parent.name for parent in parents}))
    by_class = len(names) > 1 and all(parent.parent in folders for parent in parents)
    return Dataset(root, train, val[0] if val else (), names if by_class else (), has_class_folders=by_class)
