"""Reads the labels for semantic segmentation: for each image, a mask image whose pixels are class numbers."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from deploykit.core.errors import DeploykitError
from deploykit.core.record import Array
from deploykit.data.dataset import Dataset, mirrored, sparse_sample

IGNORED = 255  # Pixels with this value have no label, as in Pascal VOC and Cityscapes.
# These are the names of a folder of images, and of the folder beside it that holds their masks.
_FOLDER_PAIRS = (("images", "masks"), ("images", "annotations"), ("JPEGImages", "SegmentationClass"))
_MASK_ENDING = "_mask.png"  # Roboflow puts each mask beside its image, under such a name.
_HOW_TO_SAVE = "Save each mask as a grey or palette PNG, whose pixels are class numbers."


@dataclass(frozen=True)
class ClassMasks:
    """Finds and reads each image's mask when it is asked for."""

    folder_pairs: Sequence[tuple[str, str]] = _FOLDER_PAIRS
    renumbering: Mapping[int, int] = field(default_factory=dict)  # It maps the values in the files to classes.

    def file_of(self, image: str) -> Path | None:
        places = (mirrored(image, *pair) for pair in self.folder_pairs)
        files = [place.with_suffix(".png") for place in places if place]
        files.append(Path(image).with_name(Path(image).stem + _MASK_ENDING))
        return next((file for file in files if file.is_file()), None)

    def __call__(self, image: str) -> Array | None:
        """Returns the class of each of an image's pixels, or None if it has no mask."""
        file = self.file_of(image)
        if file is None:
            return None
        values = _pixel_values(file)
        if not self.renumbering:
            return values
        table = np.array([self.renumbering.get(value, value) for value in range(values.max() + 1)], np.uint16)
        return np.asarray(table[values])


def with_class_masks(dataset: Dataset, masks: ClassMasks) -> Dataset:
    """Returns the dataset with these masks as its labels, or as it is if its images have none."""
    train, val = (
        [image for image in split if not image.endswith(_MASK_ENDING)] for split in (dataset.train, dataset.val)
    )
    if not any(masks.file_of(image) for image in sparse_sample(val or train)):
        return dataset
    names = () if dataset.has_class_folders else dataset.names
    return replace(dataset, train=train, val=val, names=names, has_class_folders=False, read_mask=masks)


def _pixel_values(file: Path) -> Array:
    try:
        # OpenCV would turn a palette's indices into colours.
        with Image.open(file) as image:
            values = np.asarray(ImageOps.exif_transpose(image))
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise DeploykitError(f"The mask {file} cannot be read: {error}.", _HOW_TO_SAVE) from error
    if values.ndim == 3:
        has_alpha = values.shape[2] in (2, 4)
        colours = values[..., :-1] if has_alpha else values
        if (colours != colours[..., :1]).any():
            raise DeploykitError(f"The mask {file} holds colours, which do not say what class they are.", _HOW_TO_SAVE)
        values = colours[..., 0]
    return values.astype(np.uint16)
