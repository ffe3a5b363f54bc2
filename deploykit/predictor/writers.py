"""Writes frames with their drawings, as images or as a video."""

from pathlib import Path

import cv2

from deploykit.core.errors import DeploykitError
from deploykit.core.record import Array


def write_image(pixels: Array, path: Path) -> None:
    """Writes a JPEG. Any other suffix stays in the name, so that a.png and a.jpg do not collide."""
    if path.suffix.lower() not in (".jpg", ".jpeg"):
        path = path.with_name(f"{path.name}.jpg")
    path.parent.mkdir(parents=True, exist_ok=True)
    _, encoded = cv2.imencode(".jpg", pixels)
    path.write_bytes(encoded.tobytes())


class VideoWriter:
    """Writes an MP4 file at the size of its first frame."""

    def __init__(self, path: Path, frame_rate: float) -> None:
        self._path = path
        self._frame_rate = frame_rate
        self._writer = cv2.VideoWriter()
        self._size = (0, 0)

    def write(self, pixels: Array) -> None:
        size = (pixels.shape[1], pixels.shape[0])
        if not self._writer.isOpened():
            self._size = size
            if not self._writer.open(
                str(self._path.resolve()), cv2.VideoWriter.fourcc(*"mp4v"), self._frame_rate, size
            ):
                raise DeploykitError(f"OpenCV cannot write {self._path}.", "Install an OpenCV that has FFmpeg.")
        # A camera may come back at another size, and OpenCV would skip such frames without a word.
        self._writer.write(pixels if size == self._size else cv2.resize(pixels, self._size))

    def close(self) -> None:
        self._writer.release()
