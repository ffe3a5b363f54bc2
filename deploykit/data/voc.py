"""Reads labels in Pascal VOC's XML format, as VOC itself, Roboflow, CVAT, Label Studio and LabelImg lay it out."""

import math
import unicodedata
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

import numpy as np

from deploykit.core.errors import DeploykitError
from deploykit.data.dataset import TRAIN_WORDS, VAL_WORDS, Dataset, mirrored, sparse_sample, text_lines
from deploykit.data.objects import AnnotatedImage, LabelledObject, NamedAnnotations, box_around

_CORNER_TAGS = ("xmin", "ymin", "xmax", "ymax")
# These are the names of a folder of images, and of the folder beside it that holds their XML files.
_FOLDER_PAIRS = (("JPEGImages", "Annotations"), ("images", "Annotations"), ("images", "annotations"))


def with_voc_labels(dataset: Dataset) -> Dataset:
    """Returns a folder's dataset with the labels in its XML files, or as it is if there are none."""
    images = [*dataset.train, *dataset.val]
    if not any(_label_file(image) for image in sparse_sample(images)):
        return dataset
    class_indices: dict[str, int] = {}
    annotated = {image: _read(file, class_indices) for image in images if (file := _label_file(image))}

    # The format gives its classes no order, so they take that of the alphabet, as VOC's own do.
    names = tuple(sorted(class_indices))
    new_index = {class_indices[name]: index for index, name in enumerate(names)}
    for image in annotated.values():
        image.objects[:] = [each._replace(class_index=new_index[each.class_index]) for each in image.objects]
    return replace(dataset, names=names, has_class_folders=False, annotations=NamedAnnotations(annotated))


def with_listed_splits(dataset: Dataset, lists: Path) -> Dataset:
    """Returns the dataset with the splits that the text files in `lists` give, or as it is if they give none."""

    def listed(words: Sequence[str]) -> list[str]:
        files = {file.stem.lower(): file for file in lists.glob("*.txt")}
        file = next((files[word] for word in words if word in files), None)
        stems = {Path(line.strip().replace("\\", "/")).name for line in text_lines(file)} if file else set()
        return [image for image in dataset.train if Path(image).stem in stems]

    train, val = listed((*TRAIN_WORDS, "trainval")), listed(VAL_WORDS)
    return replace(dataset, train=train or val, val=val) if train or val else dataset


def _label_file(image: str) -> Path | None:
    places = [Path(image), *(mirrored(image, *pair) for pair in _FOLDER_PAIRS)]
    files = (place.with_suffix(".xml") for place in places if place)
    return next((file for file in files if file.is_file()), None)


def _read(file: Path, class_indices: dict[str, int]) -> AnnotatedImage:
    """Reads one image's file, and adds any new class to `class_indices`."""
    try:
        root = ElementTree.parse(file).getroot()
        if root.tag != "annotation":
            raise ValueError(f"its root is <{root.tag}>, and not <annotation>")
        height, width = (round(_number(root, f"size/{side}", default=0)) for side in ("height", "width"))
        objects = []
        for element in root.findall("object"):
            name = unicodedata.normalize("NFC", element.findtext("name", "").strip())
            if not name:
                raise ValueError("an <object> has no <name>")
            objects.append(_object(element, class_indices.setdefault(name, len(class_indices))))
    except (ElementTree.ParseError, ValueError, LookupError) as error:
        raise DeploykitError(
            f"{file} is not a Pascal VOC label: {error}.", "Correct it, or export the labels again."
        ) from error
    return AnnotatedImage((height, width) if height > 0 and width > 0 else None, objects)


def _object(element: Element, class_index: int) -> LabelledObject:
    corners = np.reshape([_number(element, f"bndbox/{tag}") for tag in _CORNER_TAGS], (2, 2))
    is_difficult = element.findtext("difficult", "").strip().lower() in ("1", "true")
    found = LabelledObject(class_index, box_around(corners), is_difficult=is_difficult)
    return found.rotated(_number(element, "attributes/attribute[name='rotation']/value", default=0))


def _number(element: Element, path: str, default: float | None = None) -> float:
    text = element.findtext(path, "").strip()
    if not text and default is not None:
        return default
    try:
        if math.isfinite(float(text)):
            return float(text)
    except ValueError:
        pass
    raise ValueError(f"{path} is {text!r}, which is not a number")
