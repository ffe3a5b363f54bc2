"""Inputs that are ready for the model, from an `.npz` file: an array for each, with the samples on its first axis."""

import zipfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from deploykit.core import sizes
from deploykit.core.errors import DeploykitError, listing
from deploykit.core.record import Tensors
from deploykit.data.dataset import Dataset

_HOW_TO_SAVE = "Save it with np.savez(file, name=array, ...): one array for each input, each with as many samples."


def is_npz(path: Path) -> bool:
    return path.suffix.lower() == ".npz"


def read_arrays(path: Path) -> Tensors:
    try:
        with zipfile.ZipFile(path) as archive:
            size = sum(member.file_size for member in archive.infolist())
        sizes.require_at_most(
            sizes.CHECKPOINT_BYTES, size, f"The size of {path} in bytes", "A few hundred samples will do."
        )
        with np.load(path) as archive:
            arrays = dict(archive)
    except (zipfile.BadZipFile, ValueError, EOFError) as error:
        raise DeploykitError(f"{path} is not an .npz file of numbers: {error}.", _HOW_TO_SAVE) from error
    numeric = all(isinstance(each, np.ndarray) and each.ndim and each.dtype.kind in "biuf" for each in arrays.values())
    if not numeric or len(counts := {len(each) for each in arrays.values()}) != 1 or 0 in counts:
        shapes = listing(f"{name} {list(np.shape(each))}" for name, each in arrays.items())
        raise DeploykitError(f"The arrays in {path} are not samples: {shapes}.", _HOW_TO_SAVE)
    return arrays


def matched(arrays: Tensors, inputs: Sequence[str]) -> Tensors:
    """By the inputs' names. One array for one input may have any name."""
    if len(arrays) == len(inputs) == 1:
        return dict(zip(inputs, arrays.values(), strict=True))
    if arrays.keys() != set(inputs):
        raise DeploykitError(f"The model reads {listing(inputs)}, but the samples are {listing(arrays)}.", _HOW_TO_SAVE)
    return arrays


def read_npz(path: Path) -> Dataset:
    arrays = read_arrays(path)
    return Dataset(path, [f"{path}#{row}" for row in range(len(next(iter(arrays.values()))))], arrays=arrays)
