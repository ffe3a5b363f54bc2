"""Finds a dataset, and opens it with the reader for its format."""

import os
from dataclasses import replace
from pathlib import Path

from deploykit.core.errors import DeploykitError
from deploykit.data.arrays import is_array_file, read_array_file
from deploykit.data.class_masks import ClassMasks, with_class_masks
from deploykit.data.coco import read_coco_file, read_coco_folder
from deploykit.data.dataset import Dataset, is_image, read_folder
from deploykit.data.video import is_video, read_video
from deploykit.data.voc import with_listed_splits, with_voc_labels
from deploykit.data.wflw import read_list
from deploykit.data.yolo_yaml import read_yaml

DEFAULT_FOLDER = Path("calibration")


def open_dataset(path: Path) -> Dataset:
    """Opens a data.yaml, a COCO JSON file, a folder, a video, a WFLW list or a file of arrays."""
    if not path.exists():
        raise DeploykitError(f"The dataset {path} does not exist.", "Name a data.yaml or a folder of images.")
    if not path.is_file():
        description = path / "data.yaml"
        return read_yaml(description) if description.is_file() else read_coco_folder(path) or _read_folder(path)
    if is_video(path):
        return read_video(path)
    if is_array_file(path):
        return read_array_file(path)
    if path.suffix.lower() == ".json":
        return read_coco_file(path)
    if path.suffix.lower() == ".xml":
        raise DeploykitError(f"{path} is one XML file, not a dataset.", "Name a folder in Pascal VOC's format.")
    if path.suffix.lower() == ".txt":
        return read_list(path)
    if is_image(path.name):
        raise DeploykitError(f"{path} is one image, not a dataset.", "Name its folder.")
    return read_yaml(path)


def _read_folder(root: Path) -> Dataset:
    """Reads a folder of images, with any labels that lie in XML files or in mask images."""
    for name in ("JPEGImages", "images"):
        if (root / name).is_dir():
            images = with_listed_splits(read_folder(root / name), root / "ImageSets" / "Main")
            labelled = _with_labels(images)
            if labelled is not images:
                return replace(labelled, location=root)
    return _with_labels(read_folder(root))


def _with_labels(dataset: Dataset) -> Dataset:
    return with_voc_labels(with_class_masks(dataset, ClassMasks()))


def locate_recorded(recorded: str, checkpoint: Path | None) -> Path | None:
    """Finds the dataset that a checkpoint names: as written, then from the checkpoint's folder and its parents."""
    written = Path(recorded.replace("\\", "/"))
    folders = [Path()]
    if checkpoint:
        folders += checkpoint.resolve().parents
    for folder in folders:
        if (folder / written).exists():
            return _relative_if_possible((folder / written).resolve())
    return None


def _relative_if_possible(path: Path) -> Path:
    """Avoids a full path, since the bundle's notes quote it and may travel to other machines."""
    try:
        return Path(os.path.relpath(path))
    except ValueError:  # It is on another Windows drive.
        return path


def default_dataset() -> Dataset | None:
    """Returns the images that lie directly in `./calibration`, if any. Its subfolders may belong to other models."""
    images = sorted(str(path) for path in DEFAULT_FOLDER.glob("*") if is_image(path.name))
    return Dataset(DEFAULT_FOLDER, images) if images else None
