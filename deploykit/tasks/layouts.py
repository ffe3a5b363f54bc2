"""Describes what the parts of a model's outputs mean."""

from collections.abc import Collection
from typing import NamedTuple

from deploykit.core.choices import Background, BoxFormat
from deploykit.core.errors import DeploykitError
from deploykit.core.record import Array
from deploykit.core.signature import Head, Part, Preprocessing


class AmbiguousLayoutError(DeploykitError):
    """The outputs can be read in several ways. The remedy names the option that settles it."""


class Layout(NamedTuple):
    """One task's reading of a model's outputs."""

    task: str
    parts: tuple[Part, ...]
    classes: int | None = 0  # This is None if there are classes, but the outputs do not show their number.
    stride: int = 1
    keypoints: tuple[int, int] | None = None  # How many a detection has, and the numbers in each.
    is_certain: bool = False  # The outputs could hardly be anything else, so no hint is needed.
    head: Head | None = None
    preprocessing: Preprocessing | None = None  # Models with this layout are trained with it.
    notes: tuple[str, ...] = ()  # These tell the user of another way to read the outputs.


class LayoutHints(NamedTuple):
    """What is known about a model apart from its outputs."""

    size: tuple[int, ...]  # The input's height and width, or nothing if it is no image.
    classes: int  # This is 0 if their number is unknown.
    keypoints: tuple[int, int] | None
    likely: str | None  # The task that the user, the checkpoint or the dataset suggests.
    sigmoids: Collection[str] = ()  # The outputs that come out of a Sigmoid.
    decisions: Collection[str] = ()  # The outputs that come out of an argmax or a comparison.
    has_attention: bool = False
    has_top_k_or_nms: bool = False
    upsamples: bool = False
    named_classes: int = 0  # The number of names that the user, the checkpoint or the dataset gives.
    box_format: BoxFormat | None = None  # The user has given these two.
    background: Background | None = None


def whole_part(output: str, values: Array, hints: LayoutHints) -> Part:
    """Returns the part that covers a whole output."""
    are_whole_numbers = values.dtype.kind != "f" or bool((values == values.round()).all())
    return Part(name=output, output=output, discrete=output in hints.decisions and are_whole_numbers)


def parts_along(output: str, axis: int, widths: dict[str, int]) -> tuple[Part, ...]:
    """Cuts an output into consecutive parts with these names and widths. A width of 0 gives no part."""
    parts = []
    start = 0
    for name, width in widths.items():
        if width:
            parts.append(Part(name=name, output=output, axis=axis, start=start, stop=start + width))
        start += width
    return tuple(parts)
