"""Runs a predictor on a source of frames, and saves the predictions as drawings and as JSON."""

import json
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing
from itertools import islice
from pathlib import Path
from typing import Any

from deploykit.core.atomic import reporting_write_errors
from deploykit.core.errors import DeploykitError
from deploykit.core.progress import Progress
from deploykit.predictor.addresses import Address, Kind
from deploykit.predictor.drawing import with_prediction_drawn
from deploykit.predictor.predictor import Predictor
from deploykit.predictor.sources import Capture
from deploykit.predictor.stream import FrameResult, Stream
from deploykit.predictor.writers import VideoWriter, write_image
from deploykit.results import PredictResult
from deploykit.tasks.predictions import Detections

_JSON_FILE = "predictions.json"


def require_safe_folder(source: Address, folder: Path) -> None:
    """Raises if saving into `folder` could overwrite anything but earlier predictions."""
    holds_source = source.kind is Kind.PATH and Path(source.text).resolve().is_relative_to(folder.resolve())
    if holds_source or not _is_free_for_predictions(folder):
        raise DeploykitError(
            f"{folder} holds files that the predictions could overwrite. Nothing in it was touched.",
            "Give -o a new or empty folder.",
        )


def _is_free_for_predictions(folder: Path) -> bool:
    if not folder.exists() or (folder / _JSON_FILE).is_file():
        return True
    return folder.is_dir() and not any(folder.iterdir())


class _Saver:
    """Writes results into a folder. Nothing is opened before the first, so that bad input leaves earlier ones alone."""

    def __init__(self, folder: Path, video: VideoWriter | None, opened: ExitStack) -> None:
        self._folder = folder
        self._video = video
        self._opened = opened
        self.images = 0
        self.objects = 0

    def save(self, result: FrameResult) -> None:
        if not self.images:
            self._folder.mkdir(parents=True, exist_ok=True)
            self._json_file = self._opened.enter_context((self._folder / _JSON_FILE).open("w"))
            self._opened.callback(self._json_file.write, "\n]\n")  # The list is closed after a Ctrl-C too.
        identity: dict[str, Any] = {"image": result.file} if result.file else {"frame": result.index}
        separator = ",\n" if self.images else "[\n"
        self._json_file.write(separator + json.dumps(identity | result.prediction.as_json()))
        self.images += 1
        if isinstance(result.prediction, Detections):
            self.objects += len(result.prediction)
        drawn = with_prediction_drawn(result.image, result.prediction)
        if self._video:
            self._video.write(drawn)
        elif result.file:
            write_image(drawn, self._folder / result.file)


def save_predictions(
    predictor: Predictor, source: Address, folder: Path, max_frames: int | None, progress: Progress
) -> PredictResult:
    """Writes each frame of `source` into `folder` with its prediction drawn, and lists them all in one JSON file."""
    # The folder may lie inside the source, and hold the drawings of an earlier run.
    with (
        predictor.stream_from(source, excluded=folder) as stream,
        reporting_write_errors(folder),
        ExitStack() as opened,
    ):
        video = None
        if isinstance(stream.source, Capture):
            video = opened.enter_context(closing(VideoWriter(folder / f"{source.stem}.mp4", stream.source.frame_rate)))
        saver = _Saver(folder, video, opened)
        try:
            for result in _tracked(stream, max_frames, progress):
                saver.save(result)
        except KeyboardInterrupt:
            if not stream.source.is_live or not saver.images:  # A camera has no other end.
                raise
    if not saver.images:
        raise DeploykitError(
            f"{source.name} holds no image that can be read.", "Give an image, a folder of them or a video."
        )
    return PredictResult(
        folder=folder,
        images=saver.images,
        objects=saver.objects if predictor.task.finds_objects else None,
        dropped=stream.dropped if stream.source.is_live else None,
        reconnections=stream.reconnections,
        runtime=predictor.runtime.name,
        notes=(*predictor.notes, *stream.notes),
    )


def _tracked(stream: Stream, max_frames: int | None, progress: Progress) -> Iterator[FrameResult]:
    results: Iterable[FrameResult] = islice(stream, max_frames)
    if limits := [count for count in (stream.source.count, max_frames) if count]:
        yield from progress.track(results, "Predicting", min(limits))
    else:
        with progress.working("Predicting, until Ctrl-C" if stream.source.is_live else "Predicting"):
            yield from results
