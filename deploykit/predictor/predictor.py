"""Prepares images, runs a model on them, and decodes its outputs."""

import math
import threading
from collections.abc import Sequence
from functools import cached_property, partial
from os import PathLike, fspath
from pathlib import Path
from types import TracebackType
from typing import Any, NamedTuple

import cv2
import numpy as np

from deploykit.core.choices import TaskName
from deploykit.core.errors import DeploykitError
from deploykit.core.record import Array, Tensors
from deploykit.core.runtime import Runtime
from deploykit.data.faces import face_crop
from deploykit.data.preprocess import Canvas, Placement, read_image
from deploykit.predictor.addresses import Address, Location, address_of
from deploykit.predictor.sources import open_frames
from deploykit.predictor.stream import Stream
from deploykit.tasks.base import Task
from deploykit.tasks.predictions import Faces, Prediction, View

Image = Array | str | PathLike[str]
_TO_BGR = {1: cv2.COLOR_GRAY2BGR, 4: cv2.COLOR_BGRA2BGR}  # Each conversion is listed by its number of channels.
# Set by judgement. A face's box may reach outside the frame, but not beyond this many times the frame's longer side,
# since its crop would take too much memory.
_FARTHEST_BOX = 2


class Prepared(NamedTuple):
    """One batch for the runtime, with the views that lead from it back to each image's own pixels."""

    feeds: Tensors
    views: list[View]


class Predictor:
    """Turns images into predictions when it is called. Threads may share it."""

    def __init__(self, task: Task, runtime: Runtime, notes: Sequence[str] = ()) -> None:
        self.task = task
        self.signature = task.signature
        self.runtime = runtime
        self.notes = tuple(notes)
        self._spec = task.signature.inputs[0]
        self._local = threading.local()  # Each thread has a canvas of its own.

    def __call__(self, images: Image | Sequence[Image], boxes: Any = None) -> Any:
        """Returns the prediction for an image, or a list of predictions for a list of images.

        An image is a path, or BGR bytes as OpenCV gives them. For a landmark model, `boxes` are the faces in one
        frame, as rows of x1, y1, x2, y2. Without them, the whole image is the face.
        """
        if boxes is not None:
            return self._predict_faces(as_pixels(images), boxes)
        if isinstance(images, list | tuple) or (isinstance(images, np.ndarray) and images.ndim == 4):
            return self._predict(images)  # type: ignore[arg-type]
        return self._predict([images])[0]  # type: ignore[list-item]

    def stream(self, source: Location) -> Stream:
        """Returns an iterator with a result for each frame. The next frames are decoded while the model runs.

        The source is a video, a folder of images, a camera's number, an RTSP address or a GStreamer pipeline. A file
        loses no frame. A live source gives its newest frame and drops the older ones, and reconnects if it is lost.

        Example:
            for result in predictor.stream("rtsp://camera.local/live"):
                print(result.index, result.prediction.boxes)
        """
        return self.stream_from(address_of(source))

    def stream_from(self, address: Address, excluded: Path | None = None) -> Stream:
        """Works as `stream` does. Of a folder, it leaves out the files in `excluded`."""
        spec = self._spec
        if self.signature.frame:  # The graph reads the decoder's own bytes, so they go where the runtime wants them.
            source = open_frames(
                address, spec.size, partial(self.runtime.empty_input, spec.shape[1:], np.uint8), excluded
            )
        else:
            source = open_frames(address, None, lambda: None, excluded)
        return Stream(source, self._predict, spec.shape[0])

    def _predict(self, images: Sequence[Image]) -> list[Prediction]:
        batch_size = self._spec.shape[0]
        predictions = []
        for start in range(0, len(images), batch_size):
            feeds, views = self.prepare([as_pixels(image) for image in images[start : start + batch_size]])
            predictions += self.decode(self.runtime(feeds), views)
        return predictions

    def prepare(self, images: Sequence[Array]) -> Prepared:
        """Preprocesses at most one batch of BGR images. The feeds are valid until this thread prepares the next."""
        preprocessing = self.signature.preprocessing
        if preprocessing is None:
            raise DeploykitError(
                "The bundle does not say how to prepare an image.",
                "Export it with --mean and --std, or call the predictor's `runtime` with tensors by name.",
            )
        spec, signature = self._spec, self.signature
        if signature.frame:
            self._require_frames(images)
            if len(images) == 1 and (spec.shape[0] == 1 or spec.dynamic_axes):  # The frame is the input as it is.
                return Prepared({spec.name: np.ascontiguousarray(images[0])[None]}, [self._view_of_frames])
        if not hasattr(self._local, "canvas"):
            self._local.canvas = Canvas(spec, preprocessing, spec.shape[0], empty=self.runtime.empty_input)
        canvas = self._local.canvas
        views = []
        for row, image in enumerate(images):
            placement = Placement.of(canvas.write(row, image), signature)
            views.append(View.of(image.shape[:2], placement))
        # A model with a fixed batch size gets the unused rows too.
        rows = len(images) if 0 in self._spec.dynamic_axes else None
        values = canvas.values[:rows].astype(self._spec.dtype, copy=False)
        return Prepared({self._spec.name: values}, views)

    @cached_property
    def _view_of_frames(self) -> View:
        return View.of_input(self.signature)

    def _require_frames(self, images: Sequence[Array]) -> None:
        for image in images:
            if image.shape[:2] != self._spec.size:
                (height, width), (own_height, own_width) = image.shape[:2], self._spec.size
                raise DeploykitError(
                    f"The bundle takes frames of {own_width}x{own_height}, and this one is {width}x{height}.",
                    f"Export with --frame {width}x{height}, with the width first, or without --frame for any size.",
                )

    def decode(self, outputs: Tensors, views: Sequence[View]) -> list[Prediction]:
        """Returns the prediction for each image that `prepare` gave a view of."""
        return [self.task.prediction(outputs, row, view) for row, view in enumerate(views)]

    def _predict_faces(self, frame: Array, boxes: Any) -> Faces:
        if self.signature.task != TaskName.LANDMARKS:
            raise DeploykitError(
                f"Boxes are for a landmark model, and the task is {self.signature.task}.", "Drop them."
            )
        corners = np.asarray(boxes, float)
        if corners.size and not _are_boxes_near(corners, frame):
            raise DeploykitError(
                "The boxes are not rows of four numbers near the frame.", "Give x1, y1, x2, y2, in pixels."
            )
        crops = [face_crop(frame, box) for box in corners.reshape(-1, 2, 2)]
        faces = self([pixels for pixels, _ in crops])
        point_count = math.prod(self.signature.outputs[0].shape[1:]) // 2
        points = np.empty((len(crops), point_count, 2), np.float32)
        for row, (_, top_left) in enumerate(crops):
            points[row] = faces[row].points[0] + top_left
        return Faces(points)

    def close(self) -> None:
        self._local = threading.local()  # The canvases may lie in the runtime's own memory.
        self.runtime.close()

    def __enter__(self) -> "Predictor":
        return self

    def __exit__(self, *error: type[BaseException] | BaseException | TracebackType | None) -> None:
        self.close()


def _are_boxes_near(corners: Array, frame: Array) -> bool:
    return corners.shape[-1:] == (4,) and bool(np.abs(corners).max() <= _FARTHEST_BOX * max(frame.shape))


def as_pixels(image: object) -> Array:
    """Returns the BGR bytes of a path, or of a grey, BGR or BGRA array. It raises for anything else."""
    if isinstance(image, str | PathLike):
        pixels = read_image(fspath(image))
        if pixels is None:
            raise DeploykitError(f"{image} is missing, or is no image.", "Give the path of an image file.")
        return pixels
    if isinstance(image, np.ndarray) and image.dtype == np.uint8 and image.size and image.ndim in (2, 3):
        channels = image.shape[2] if image.ndim == 3 else 1
        if channels == 3:
            return image
        if channels in _TO_BGR:
            return cv2.cvtColor(image, _TO_BGR[channels])
    given = f"{image.dtype} array of shape {image.shape}" if isinstance(image, np.ndarray) else type(image).__name__
    raise DeploykitError(f"A {given} is not an image.", "Give a path, or height x width x 3 bytes in BGR order.")
