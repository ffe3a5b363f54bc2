"""Defines a dataset as two lists of items, and reads one from a folder. No image is opened until it is drawn.

An item is usually the path of an image. One that is a frame, a face or a row within a file is written `file#place`.
"""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from deploykit.core.errors import DeploykitError
from deploykit.core.record import Array, Tensors
from deploykit.data.objects import Annotations
from deploykit.data.preprocess import read_image

IMAGE_SUFFIXES = frozenset({".bmp", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"})
# These name the splits, the likeliest first.
TRAIN_WORDS = ("train", "training")
VAL_WORDS = ("val", "valid", "validation", "test")
# Set by judgement. If none of about this many images has a label file, the dataset is taken to have no labels.
_IMAGES_SEARCHED_FOR_LABELS = 500


@dataclass(frozen=True)
class Dataset:
    """The items of a dataset's two splits, and what is known about their labels."""

    location: Path | str  # For a dataset that lies in no file, these are words that describe it.
    train: Sequence[str]
    val: Sequence[str] = ()
    names: tuple[str, ...] = ()  # The names of the classes.
    names_by_id: tuple[str, ...] = ()  # The same, each at the position of its id, which some models take as its index.
    annotations: Annotations | None = None  # The objects in each image.
    keypoint_sigmas: tuple[float, ...] = ()  # The constants of OKS, if the dataset has its own.
    read_mask: Callable[[str], Array | None] | None = None  # It returns the class of each of an image's pixels.
    has_class_folders: bool = False  # Each image lies in a folder named after its class.
    points: Mapping[str, Array] = field(default_factory=dict)  # Each face's landmarks, as fractions of its crop.
    arrays: Tensors = field(default_factory=dict)  # These stand in for images.
    rows: Mapping[str, int] = field(default_factory=dict)  # Each item's row in those arrays.
    read: Callable[[str], Array | None] = read_image  # It returns an item's BGR pixels, or None if it is unreadable.


def item_in(file: Path | str, place: int | str) -> str:
    """Returns the item for a frame, a face or a row within a file."""
    return f"{file}#{place}"


def file_of(item: str) -> Path:
    """Returns the file of an item that `item_in` made."""
    return Path(item.rpartition("#")[0])


def index_of(item: str) -> int:
    """Returns the number of the frame, for an item that `item_in` made."""
    return int(item.rpartition("#")[2])


def folder_of(image: str) -> str:
    """Returns an image's folder. It avoids `Path`, which is slow for a million images."""
    return image.rpartition(os.sep)[0]


def mirrored(image: str, folder: str, twin: str) -> Path | None:
    """Returns an image's path with `twin` in place of the last folder called `folder`, or None if it lies in none."""
    before, separator, after = str(Path(image).absolute()).rpartition(f"{os.sep}{folder}{os.sep}")
    return Path(before or os.sep, twin, after) if separator else None


def sparse_sample(images: Sequence[str]) -> Sequence[str]:
    """Returns enough of the images to tell whether a dataset has labels, evenly spaced."""
    return images[:: len(images) // _IMAGES_SEARCHED_FOR_LABELS + 1]


def text_lines(file: Path) -> list[str]:
    try:
        return file.read_text(encoding="utf-8-sig").splitlines()
    except UnicodeDecodeError as error:
        raise DeploykitError(f"{file} is not UTF-8 text.", "Save it again as UTF-8.") from error


def is_image(name: str) -> bool:
    """Returns whether a file name has an image's suffix, and is not hidden."""
    suffix = name[name.rfind(".") :]
    return not name.startswith(".") and suffix.lower() in IMAGE_SUFFIXES


def images_under(folder: Path) -> list[str]:
    """Returns the sorted paths of the images at any depth, leaving out hidden folders."""
    images = []
    for root, folders, files in os.walk(folder, followlinks=True):
        folders[:] = [name for name in folders if not name.startswith(".")]
        images += [f"{root}{os.sep}{name}" for name in files if is_image(name)]
    return sorted(images)


def read_folder(root: Path) -> Dataset:
    """Reads a folder of images, or of class folders. Either may be divided into `train` and `val`."""
    splits = (_first_folder(root, TRAIN_WORDS), _first_folder(root, VAL_WORDS))
    folders = [split for split in splits if split] or [root]
    train = images_under(folders[0])
    val = images_under(folders[1]) if len(folders) > 1 else ()
    if not train:
        raise DeploykitError(
            f"There are no images in {folders[0]}.", f"Name a folder with {', '.join(sorted(IMAGE_SUFFIXES))} files."
        )
    image_folders = {folder_of(image) for image in (*train, *val)}
    parents = [Path(folder) for folder in image_folders]
    names = tuple(sorted({parent.name for parent in parents}))
    if len(names) > 1 and all(parent.parent in folders for parent in parents):
        return Dataset(root, train, val, names, has_class_folders=True)
    return Dataset(root, train, val)


def _first_folder(root: Path, names: Sequence[str]) -> Path | None:
    return next((root / name for name in names if (root / name).is_dir()), None)
