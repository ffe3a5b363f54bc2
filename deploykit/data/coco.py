"""Reads labels in COCO's JSON format, as COCO itself, Roboflow, CVAT and Label Studio lay it out."""

import json
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, FiniteFloat, ValidationError

from deploykit.core import sizes
from deploykit.core.errors import DeploykitError, listing
from deploykit.data.dataset import TRAIN_WORDS, VAL_WORDS, Dataset
from deploykit.data.objects import AnnotatedImage, LabelledObject, NamedAnnotations, RunLengths, box_around

# Where the tools put their JSON within a dataset's folder. The first pattern that finds a COCO file is taken.
_PATTERNS = (
    "*/_annotations.coco.json",
    "*.coco.json",
    "annotations/instances_*.json",
    "annotations/*.json",
    "result.json",
    "annotations.json",
    "instances*.json",
)
_EXPORT_AGAIN = "Export the labels again, as COCO JSON."
_LARGEST_ID = 10_000  # Set by judgement. With a larger id, no model would use the ids as its class numbers.


class _Entry(BaseModel):
    model_config = ConfigDict(coerce_numbers_to_str=True)  # So an id may be a number or a string.


class _Image(_Entry):
    id: str
    file_name: str
    width: FiniteFloat | None = None
    height: FiniteFloat | None = None


class _Category(_Entry):
    id: int
    name: str
    supercategory: str | None = None


class _EncodedMask(_Entry):
    size: tuple[int, int]
    counts: list[int] | str


class _Attributes(_Entry):
    rotation: FiniteFloat = 0


class _Annotation(_Entry):
    image_id: str
    category_id: int
    bbox: Annotated[list[FiniteFloat], Field(min_length=4, max_length=4)] | tuple[()] | None = None
    segmentation: list[list[FiniteFloat]] | _EncodedMask | None = None
    keypoints: list[FiniteFloat] | None = None
    area: FiniteFloat | None = None
    iscrowd: bool | None = None
    attributes: _Attributes | list[Any] | None = None


class _File(_Entry):
    images: list[_Image]
    categories: list[_Category]
    annotations: list[_Annotation] = []


def read_coco_file(file: Path) -> Dataset:
    """Reads one JSON file as a dataset with one split."""
    content = _parsed(file)
    if content is None:
        raise DeploykitError(f"{file} is not COCO JSON: it has no `images` and `categories`.", _EXPORT_AGAIN)
    return _dataset(file, {file: content})


def read_coco_folder(root: Path) -> Dataset | None:
    """Reads a folder with a JSON file for each split, or returns None if it has none."""
    for pattern in _PATTERNS:
        files = _splits_among(sorted(file for file in root.glob(pattern) if not file.name.startswith(".")), root)
        contents = {file: content for file in files if (content := _parsed(file))}
        if contents:
            return _dataset(root, contents)
    return None


def _splits_among(files: Sequence[Path], root: Path) -> list[Path]:
    """Returns the files of the train split and the val split, in that order, as far as there are any."""

    def named(words: Iterable[str]) -> list[Path]:
        """Returns the files that have the first of these words that any has."""
        for word in words:
            if found := [file for file in files if word in _words_in(file.relative_to(root))]:
                return found
        return []

    splits = [split for split in (named(TRAIN_WORDS), named(VAL_WORDS)) if split] or [list(files)]
    for split in splits:
        if len(split) > 1:
            raise DeploykitError(
                f"{root} has several files that could hold its labels: {listing(map(str, split), 4)}.",
                "Name one of them with --data.",
            )
    return [file for split in splits for file in split]


def _words_in(path: Path) -> list[str]:
    return re.findall("[a-z]+", str(path).lower())


def _parsed(file: Path) -> _File | None:
    """Returns the file's content, or None if it is JSON of some other kind."""
    remedy = "Give --data a smaller split."
    sizes.require_at_most(sizes.LABEL_FILE_BYTES, file.stat().st_size, f"The size of {file} in bytes", remedy)
    try:
        fields = json.loads(file.read_bytes())
    except (ValueError, RecursionError) as error:
        raise DeploykitError(f"{file} is not valid JSON: {error}.", _EXPORT_AGAIN) from error
    if not isinstance(fields, dict) or not {"images", "categories"} <= fields.keys():
        return None
    try:
        return _File.model_validate(fields)
    except ValidationError as error:
        first = error.errors()[0]
        where = ".".join(map(str, first["loc"][:3]))
        raise DeploykitError(f"{where} in {file} is not as COCO defines it. {first['msg']}.", _EXPORT_AGAIN) from error


def _dataset(location: Path, contents: dict[Path, _File]) -> Dataset:
    # The splits are joined by the names of their classes, since each file may number them in its own way.
    names = tuple(dict.fromkeys(name for content in contents.values() for name in _class_names(content)))
    train, *val = splits = [_annotated_images(file, content, names) for file, content in contents.items()]
    return Dataset(
        location,
        train=list(train),
        val=list(val[0]) if val else (),
        names=names,
        names_by_id=_names_by_id(next(iter(contents.values()))),
        annotations=NamedAnnotations({path: image for split in splits for path, image in split.items()}),
    )


def _class_names(content: _File) -> list[str]:
    """Returns the names in the order of their ids, without a category that is only the parent of the others."""
    used_ids = {annotation.category_id for annotation in content.annotations}
    categories = sorted(content.categories, key=lambda category: category.id)
    parents = {each.supercategory for each in categories if each.supercategory != each.name}
    used_names = {each.name for each in categories if each.id in used_ids}
    return [each.name for each in categories if each.id in used_ids or each.name not in parents | used_names]


def _names_by_id(content: _File) -> tuple[str, ...]:
    names = {category.id: category.name for category in content.categories}
    count = max(names, default=-1) + 1
    return tuple(names.get(id, f"class_{id}") for id in range(count)) if count <= _LARGEST_ID else ()


def _annotated_images(file: Path, content: _File, names: Sequence[str]) -> dict[str, AnnotatedImage]:
    """Returns one file's images, by their paths."""
    index_of_name = {name: index for index, name in enumerate(names)}
    class_indices = {each.id: index_of_name[each.name] for each in content.categories if each.name in index_of_name}
    by_id = {}
    for image in content.images:
        size = (round(image.height), round(image.width)) if image.height and image.width else None
        by_id[image.id] = AnnotatedImage(size, [])
    if not by_id or len(by_id) < len(content.images):
        raise DeploykitError(f"{file} lists no images, or gives two of them the same id.", _EXPORT_AGAIN)

    for position, annotation in enumerate(content.annotations):
        try:
            if annotation.image_id not in by_id:
                raise ValueError(f"no image has the id {annotation.image_id}")
            if annotation.category_id not in class_indices:
                raise ValueError(f"no category has the id {annotation.category_id}")
            by_id[annotation.image_id].objects.append(_object(annotation, class_indices[annotation.category_id]))
        except ValueError as error:
            raise DeploykitError(f"annotations.{position} in {file} is not valid: {error}.", _EXPORT_AGAIN) from error

    folders = _ImageFolders(file)
    images: dict[str, AnnotatedImage] = {}
    for image in content.images:
        # Label Studio lists an image once for each person who labelled it, and the first is taken.
        images.setdefault(folders.path_of(image.file_name), by_id[image.id])
    return images


def _object(annotation: _Annotation, class_index: int) -> LabelledObject:
    segmentation = annotation.segmentation
    mask = _run_lengths(segmentation) if isinstance(segmentation, _EncodedMask) else None
    outlines = segmentation if isinstance(segmentation, list) else []
    polygons = [np.array(outline, np.float32).reshape(-1, 2) for outline in outlines if len(outline) >= 6]
    if annotation.bbox:
        left, top, width, height = annotation.bbox
        box = box_around(np.array([[left, top], [left + width, top + height]]))
    elif polygons:
        box = box_around(np.concatenate(polygons))
    else:
        raise ValueError("it has no bbox and no polygon")
    keypoints = np.array(annotation.keypoints, np.float32).reshape(-1, 3) if annotation.keypoints else None
    found = LabelledObject(
        class_index, box, polygons, mask, keypoints, annotation.area or None, is_crowd=bool(annotation.iscrowd)
    )
    return found.rotated(annotation.attributes.rotation) if isinstance(annotation.attributes, _Attributes) else found


def _run_lengths(mask: _EncodedMask) -> RunLengths:
    counts = _decompressed(mask.counts) if isinstance(mask.counts, str) else mask.counts
    height, width = mask.size
    if min(height, width) < 1 or height * width > sizes.IMAGE_PIXELS:
        raise ValueError(f"its mask has the size {width}x{height}")
    if sum(counts) != height * width or min(counts) < 0:
        raise ValueError("the runs of its mask do not fill the mask")
    return RunLengths(mask.size, counts)


def _decompressed(text: str) -> list[int]:
    """Reads COCO's string form of run lengths.

    Each number is a signed LEB128 with five bits to a character, counted from "0". From the fourth on, it is the
    difference from the run two places earlier.
    """
    counts: list[int] = []
    number = bits = 0
    for character in text:
        code = ord(character) - ord("0")
        number |= (code & 0b011111) << bits
        bits += 5
        if code & 0b100000:  # More characters follow.
            continue
        if code & 0b010000:  # This is the sign bit.
            number -= 1 << bits
        counts.append(number + counts[-2] if len(counts) > 2 else number)
        number = bits = 0
    return counts


class _ImageFolders:
    """Finds the images that a JSON file names. Their paths are often those of the labelling tool's own machine."""

    def __init__(self, file: Path) -> None:
        own, above = file.parent, file.absolute().parent.parent
        split = file.stem.rpartition("_")[2]  # This is `val2017` for instances_val2017.json.
        # The folders of the file's own split come first, since two splits may have images of the same name.
        self._roots = [base / folder for folder in (split, f"images/{split}") for base in (own, above)]
        self._roots += [own, own / "images", own / "data", above / "images", above]
        self._own = own
        self._found: dict[str, Path] = {}

    def path_of(self, written: str) -> str:
        folder, _, name = written.strip().replace("\\", "/").rpartition("/")
        if folder not in self._found:
            parts = [part for part in folder.split("/") if part]
            tails = [Path(*parts[start:]) for start in range(len(parts) + 1)]
            places = [root / tail for tail in tails for root in self._roots] + [Path(folder)]
            place = next((place for place in places if (place / name).is_file()), None)
            if place is None:
                return str(self._own / folder / name)  # It will be counted as unreadable.
            self._found[folder] = place
        return str(self._found[folder] / name)
