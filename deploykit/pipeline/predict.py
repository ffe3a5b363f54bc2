"""Runs a bundle on an image, a folder or a video, and writes the drawn results and their JSON."""

import json
from collections.abc import Iterator
from contextlib import ExitStack, closing
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import cv2

from deploykit.bundle.folder import writing
from deploykit.bundle.reading import Bundle
from deploykit.core.errors import DeploykitError
from deploykit.core.options import PredictOptions
from deploykit.core.progress import SILENT, Progress
from deploykit.core.record import Array
from deploykit.core.results import PredictResult
from deploykit.data.dataset import images_under
from deploykit.data.preprocess import read_image
from deploykit.data.video import VIDEO_SUFFIXES, open_video
from deploykit.pipeline.images import skipped
from deploykit.predictor.drawing import drawn
from deploykit.predictor.loading import load
from deploykit.tasks.findings import Detections

RESULTS = "predictions.json"


class _Frame(NamedTuple):
    place: dict[str, Any]  # What the JSON calls it.
    pixels: Array


class _Images:
    def __init__(self, source: Path, folder: Path) -> None:
        self._folder, self._root = folder, source if source.is_dir() else source.parent
        files = map(Path, images_under(source)) if source.is_dir() else [source]
        inside = folder.resolve()
        self._files = [file for file in files if not (source.is_dir() and file.resolve().is_relative_to(inside))]
        self.count, self.unreadable = len(self._files), list[str]()

    def __iter__(self) -> Iterator[_Frame]:
        for file in self._files:
            if (pixels := read_image(str(file))) is None:
                self.unreadable.append(str(file))
            else:
                yield _Frame({"image": file.relative_to(self._root).as_posix()}, pixels)

    def write(self, frame: _Frame) -> None:
        name = frame.place["image"]
        path = self._folder / (name if name.lower().endswith((".jpg", ".jpeg")) else f"{name}.jpg")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(cv2.imencode(".jpg", frame.pixels)[1].tobytes())

    def close(self) -> None:
        pass


class _Video:
    def __init__(self, source: Path, folder: Path) -> None:
        self._capture, self.count = open_video(source)
        self._path, self._writer, self.unreadable = folder / f"{source.stem}.mp4", cv2.VideoWriter(), list[str]()

    def __iter__(self) -> Iterator[_Frame]:
        index = 0
        while (read := self._capture.read())[0]:
            yield _Frame({"frame": index}, read[1])
            index += 1

    def write(self, frame: _Frame) -> None:
        if not self._writer.isOpened():
            codec, rate = cv2.VideoWriter.fourcc(*"mp4v"), self._capture.get(cv2.CAP_PROP_FPS) or 30
            if not self._writer.open(str(self._path.resolve()), codec, rate, frame.pixels.shape[1::-1]):
                raise DeploykitError(f"OpenCV cannot write {self._path}.", "Install an OpenCV that has FFmpeg.")
        self._writer.write(frame.pixels)

    def close(self) -> None:
        self._writer.release()
        self._capture.release()


def predict(bundle: Path, source: Path, options: PredictOptions, progress: Progress = SILENT) -> PredictResult:
    folder = options.output or Path(f"{source.resolve().stem}_predictions")
    _require_usable(source, folder)
    media = (_Video if source.is_file() and source.suffix.lower() in VIDEO_SUFFIXES else _Images)(source, folder)
    images = objects = 0
    with closing(media), load(Bundle.open(bundle), options) as predictor, writing(folder), ExitStack() as opened:
        frames = iter(progress.track(media, "Predicting", media.count))
        while batch := list(islice(frames, predictor.signature.inputs[0].shape[0])):
            for frame, findings in zip(batch, predictor([frame.pixels for frame in batch]), strict=True):
                if not images:  # Only now, so that bad input leaves earlier results alone.
                    folder.mkdir(parents=True, exist_ok=True)
                    results = opened.enter_context((folder / RESULTS).open("w"))
                    opened.callback(results.write, "\n]\n")  # Also after Ctrl-C.
                results.write(("," if images else "[") + "\n" + json.dumps(frame.place | findings.as_json()))
                images, objects = images + 1, objects + (len(findings) if isinstance(findings, Detections) else 0)
                media.write(frame._replace(pixels=drawn(frame.pixels, findings)))
    if not images:
        raise DeploykitError(
            f"{source} holds no image that can be read.", "Give an image, a folder of them or a video."
        )
    return PredictResult(
        folder=folder,
        images=images,
        objects=objects if predictor.signature.task.finds_objects else None,
        runtime=predictor.runtime.name,
        notes=(*predictor.notes, *skipped(media.unreadable)),
    )


def _require_usable(source: Path, folder: Path) -> None:
    if not source.exists():
        raise DeploykitError(f"{source} does not exist.", "Give an image, a folder of them or a video.")
    ours = not folder.exists() or (folder / RESULTS).is_file() or (folder.is_dir() and not any(folder.iterdir()))
    if not ours or source.resolve().is_relative_to(folder.resolve()):
        raise DeploykitError(
            f"{folder} holds files that the results could overwrite. Nothing in it was touched.",
            "Give -o a new or empty folder.",
        )
