"""The options that name a dataset."""

from collections.abc import Iterable
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

from deploykit.core.errors import DeploykitError
from deploykit.core.options import AnyPath, Option

if TYPE_CHECKING:
    from deploykit.data.dataset import Dataset


class DataSource:
    """A path or an iterable, which is read when it is first needed and never again."""

    def __init__(self, given: Path | Iterable[Any]) -> None:
        self._given = given

    @cached_property
    def dataset(self) -> "Dataset":
        from deploykit.data.iterables import read_iterable
        from deploykit.data.opening import open_dataset

        return open_dataset(self._given) if isinstance(self._given, Path) else read_iterable(self._given)


class PathOrIterable(Option[AnyPath | Iterable[Any] | None, DataSource | None]):
    """The path of a dataset. From Python, it may be a DataLoader or another iterable of batches instead."""

    command_line_type = Path

    def convert(self, value: Any) -> DataSource:
        if isinstance(value, DataSource):
            return value
        if isinstance(value, str | PathLike):
            return DataSource(Path(value))
        if isinstance(value, Iterable) or (hasattr(value, "__getitem__") and hasattr(value, "__len__")):
            return DataSource(value)
        raise DeploykitError(
            f"{self.name}={value!r} is not valid.", "Give a path, a DataLoader or an iterable of arrays."
        )


DATA = PathOrIterable(
    "The dataset: a data.yaml, COCO JSON, a folder of images with any labels, a video, a WFLW list, or an .npy or .npz "
    "file. Python also takes a DataLoader.",
    metavar="PATH",
)
