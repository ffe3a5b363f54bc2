"""The predictions for the frames of a source, as they come."""

import weakref
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import TracebackType
from typing import Any

from deploykit.core.record import Array
from deploykit.predictor.read_ahead import ReadAhead
from deploykit.predictor.sources import Capture, FrameSource


@dataclass(frozen=True)
class FrameResult:
    """One frame, and what the model makes of it."""

    index: int  # It counts the source's frames from 0, so a gap shows that some were dropped.
    image: Array  # The frame's BGR bytes, which are the caller's to keep.
    prediction: Any  # What the predictor gives for that image.
    file: str | None = None  # For a folder of images, the image's path from that folder.


class Stream:
    """An iterator of results. It frees its source at the end, on `close`, or once nothing refers to it."""

    def __init__(self, source: FrameSource, predict: Callable[[list[Array]], Sequence[Any]], batch_size: int) -> None:
        self.source = source
        self._predict = predict
        self._reader = ReadAhead(source, batch_size)
        self._ready: deque[FrameResult] = deque()
        # This also runs at exit, where a thread that is still inside OpenCV would abort the process.
        self._finalizer = weakref.finalize(self, self._reader.close)

    @property
    def dropped(self) -> int:
        """How many frames of a live source were skipped, because a newer one came before their turn."""
        return self._reader.dropped

    @property
    def reconnections(self) -> int:
        """How often a live source was lost, and gave frames again."""
        return self.source.reconnections if isinstance(self.source, Capture) else 0

    @property
    def notes(self) -> list[str]:
        """A sentence for each thing that could not be read, such as a broken image or the end of a video."""
        return self.source.notes()

    def __iter__(self) -> "Stream":
        return self

    def __next__(self) -> FrameResult:
        if not self._ready:
            frames = self._reader.take()
            if not frames:
                raise StopIteration
            predictions = self._predict([frame.pixels for frame in frames])
            for frame, prediction in zip(frames, predictions, strict=True):
                self._ready.append(FrameResult(frame.number, frame.pixels, prediction, frame.file))
        return self._ready.popleft()

    def close(self) -> None:
        self._finalizer()

    def __enter__(self) -> "Stream":
        return self

    def __exit__(self, *error: type[BaseException] | BaseException | TracebackType | None) -> None:
        self.close()
