"""Reads a DataLoader, or any other iterable of batches, as a dataset.

An export goes over its samples many times, while an iterable may shuffle, augment, or run only once. So it is read
once, into temporary files.
"""

import hashlib
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack
from typing import IO, Any

import numpy as np

from deploykit.core.errors import DeploykitError, raised_in
from deploykit.core.record import Array, Tensors
from deploykit.data.arrays import is_numeric, positional_name
from deploykit.data.dataset import Dataset

# Reading stops at either of these. Both are set by judgement. A third of the samples is what judges a model by default.
MOST_SAMPLES = 3000
_MOST_BYTES = 4 * 2**30
_HOW_TO_YIELD = (
    "Yield batches: an array, or a tuple or a dict with one for each input. The first axis counts the samples."
)


def read_iterable(source: Any) -> Dataset:
    """Returns a dataset with an item for each distinct sample among the first that `source` gives."""
    description = f"the {type(source).__name__}"
    files: dict[str, IO[bytes]] = {}
    first: Tensors = {}
    rows: dict[str, int] = {}
    count = 0
    is_cut_short = False
    with ExitStack() as opened:
        for sample in _samples(source, description):
            if not first:
                first = sample
                files = {name: opened.enter_context(tempfile.TemporaryFile()) for name in sample}
            if count == MOST_SAMPLES or sum(file.tell() for file in files.values()) >= _MOST_BYTES:
                is_cut_short = True
                break
            for name in _varying_in_shape(first, sample, description):
                del files[name], first[name]
            for name, file in files.items():
                file.write(sample[name].astype(first[name].dtype).tobytes())
            # An item is named by its content, so that a bundle knows its calibration samples again in any order.
            rows.setdefault(hashlib.sha256(b"".join(sample[name].tobytes() for name in files)).hexdigest(), count)
            count += 1
        if not count:
            raise DeploykitError(f"{description.capitalize()} yields no samples.", "Give a new one, which has some.")
        arrays = {name: _mapped(file, count, first[name]) for name, file in files.items()}
    location = f"the first {count:,} samples of {description}" if is_cut_short else description
    return Dataset(location, list(rows), arrays=arrays, rows=rows)


def _mapped(file: IO[bytes], count: int, sample: Array) -> Array:
    """Returns a file's samples as an array, which stays valid once the file is closed."""
    file.flush()
    return np.memmap(file, sample.dtype, "r", shape=(count, *sample.shape))


def _varying_in_shape(first: Tensors, sample: Tensors, description: str) -> list[str]:
    """Returns the arrays whose shape varies, as a detector's labels do. It raises if that of the first one does."""
    names = [name for name in first if name not in sample or sample[name].shape != first[name].shape]
    leading = next(iter(first))
    if leading in names:
        shapes = f"{list(first[leading].shape)} and {list(np.shape(sample.get(leading, ())))}"
        raise DeploykitError(f"The samples of {description} differ in shape: {shapes}.", "Resize them all to one size.")
    return names


def _samples(source: Any, description: str) -> Iterator[Tensors]:
    # PyTorch's map-style datasets are indexed, and each of their items is one sample.
    gives_single_samples = not isinstance(source, Iterable)
    for item in _items(source, description):
        arrays = _arrays_in(item, add_batch_axis=gives_single_samples)
        if not arrays:
            raise DeploykitError(
                f"{description.capitalize()} yields a {type(item).__name__} that does not start with an array.",
                _HOW_TO_YIELD,
            )
        for row in range(len(next(iter(arrays.values())))):
            yield {name: np.asarray(values[row]) for name, values in arrays.items()}


def _items(source: Any, description: str) -> Iterator[object]:
    try:
        if isinstance(source, Mapping) or hasattr(source, "shape"):  # It is one large batch.
            yield source
        elif isinstance(source, Iterable):
            yield from source
        else:
            yield from (source[index] for index in range(len(source)))
    except Exception as error:  # The user's code may raise anything.
        raise DeploykitError(f"Reading {description} {raised_in(error)}.", "Correct it.") from error


def _arrays_in(item: object, *, add_batch_axis: bool) -> Tensors:
    """Returns the arrays of one batch. What is not an array with a row for each sample is left out."""
    if isinstance(item, Mapping):
        fields = {str(name): value for name, value in item.items()}
    else:
        values = item if isinstance(item, tuple | list) else [item]
        fields = {positional_name(position): value for position, value in enumerate(values)}
    arrays: Tensors = {}
    for name, value in fields.items():
        array = as_array(value)
        array = array[None] if add_batch_axis else array
        count = len(next(iter(arrays.values()))) if arrays else None
        if is_numeric(array) and array.size and count in (None, len(array)):
            arrays[name] = array
        elif not isinstance(item, Mapping):
            break  # What follows would take the wrong position.
    return arrays


def as_array(value: Any) -> Array:
    """Returns what the user's code has given as an array. What is no regular array becomes one that is not numeric."""
    if hasattr(value, "detach"):  # It is PyTorch's, and may be on a GPU.
        value = value.detach().cpu()
        value = value.float() if value.is_floating_point() else value
    try:
        return np.asarray(value)
    except ValueError:  # It is ragged.
        return np.array(None)
