"""Reads ready-made inputs from an `.npy` or `.npz` file. The samples lie along the first axis of each array."""

import zipfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from deploykit.core import sizes
from deploykit.core.errors import DeploykitError, listing
from deploykit.core.record import Array, Tensors
from deploykit.data.dataset import Dataset, item_in

_HOW_TO_SAVE = "Save it with np.savez(file, name=array, ...): one array for each input, each with as many samples."
_NUMERIC_KINDS = "biuf"  # These are numpy's codes for booleans, signed and unsigned integers, and floats.
_LABEL_NAMES = ("label", "labels", "target", "targets", "y")


def is_array_file(path: Path) -> bool:
    return path.suffix.lower() in (".npy", ".npz")


def positional_name(position: int) -> str:
    """Returns the name that `np.savez` gives to an array that has none of its own."""
    return f"arr_{position}"


def are_positional(arrays: Tensors) -> bool:
    return list(arrays) == [positional_name(position) for position in range(len(arrays))]


def is_numeric(array: object) -> bool:
    """Returns whether this is an array of numbers, with an axis for the samples."""
    return isinstance(array, np.ndarray) and array.ndim > 0 and array.dtype.kind in _NUMERIC_KINDS


def read_array_file(path: Path) -> Dataset:
    """Returns a dataset with an item for each sample. It raises unless all arrays hold equally many."""
    try:
        arrays = _read_npz(path) if zipfile.is_zipfile(path) else {positional_name(0): np.load(path, mmap_mode="r")}
    except (zipfile.BadZipFile, ValueError, EOFError) as error:
        raise DeploykitError(f"{path} is not an {path.suffix} file of numbers: {error}.", _HOW_TO_SAVE) from error
    counts = {len(array) if is_numeric(array) else 0 for array in arrays.values()}
    if len(counts) != 1 or 0 in counts:
        shapes = listing(f"{name} {list(np.shape(array))}" for name, array in arrays.items())
        raise DeploykitError(f"The arrays in {path} are not samples: {shapes}.", _HOW_TO_SAVE)
    rows = {item_in(path, row): row for row in range(counts.pop())}
    return Dataset(path, list(rows), arrays=arrays, rows=rows)


def _read_npz(path: Path) -> Tensors:
    with zipfile.ZipFile(path) as archive:
        unpacked_size = sum(member.file_size for member in archive.infolist())
    remedy = "A few hundred samples will do."
    sizes.require_at_most(sizes.CHECKPOINT_BYTES, unpacked_size, f"The size of {path} in bytes", remedy)
    with np.load(path) as archive:
        return dict(archive)


def without_labels(arrays: Tensors) -> Tensors:
    """Returns the arrays whose names do not say that they are labels."""
    return {name: values for name, values in arrays.items() if name not in _LABEL_NAMES} or arrays


def matched(arrays: Tensors, inputs: Sequence[str]) -> Tensors:
    """Returns the arrays for a model's inputs, by the inputs' names.

    They are matched by name, or by position if they have no names. One array for one input may have any name.
    """
    if arrays.keys() >= set(inputs):
        return {name: arrays[name] for name in inputs}
    if are_positional(arrays) and len(arrays) >= len(inputs):
        return dict(zip(inputs, arrays.values(), strict=False))
    if len(without_labels(arrays)) == len(inputs) == 1:
        return dict(zip(inputs, without_labels(arrays).values(), strict=True))
    raise DeploykitError(
        f"The model reads {listing(inputs)}, but the samples are {listing(arrays)}.",
        "Give an array for each input, under that input's name.",
    )


def labels_among(arrays: Tensors) -> Array | None:
    """Returns the integer labels for a model with one input: the second array of a tuple, or one that is named so."""
    names = [positional_name(1)] if are_positional(arrays) else [*arrays.keys() - without_labels(arrays).keys()]
    found = [arrays[name] for name in names if name in arrays and arrays[name].dtype.kind in "biu"]
    return found[0] if len(found) == 1 else None
