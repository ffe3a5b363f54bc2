"""Reads the frames of images, videos, cameras and streams, one after another."""

import itertools
import logging
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import cv2

from deploykit.core.errors import DeploykitError
from deploykit.core.record import Array
from deploykit.data.dataset import images_under
from deploykit.data.image_sets import unreadable_notes
from deploykit.data.preprocess import read_image
from deploykit.data.video import is_video
from deploykit.predictor.addresses import Address, Kind

logger = logging.getLogger(__name__)

# These are set by judgement.
_TIMEOUT_MILLISECONDS = 5000  # A stream that is silent for so long has been lost.
_SECONDS_BETWEEN_TRIES = 0.5
_USUAL_FRAME_RATE = 30  # This is for a source that does not state a credible one.
_HIGHEST_FRAME_RATE = 1000
# A container's count of frames is often worked out from its duration, and so may be a little too high.
_COUNT_TOLERANCE = 0.98
_FIRST_WITH_GSTREAMER_TIMEOUTS = (4, 8)  # An OpenCV that has none refuses to open a pipeline with them.

# It returns memory for a frame to be decoded into, or None to let OpenCV allocate it.
NewFrame = Callable[[], Array | None]


class Frame(NamedTuple):
    number: int  # It counts from 0, and includes the frames that were dropped.
    pixels: Array
    file: str | None = None  # An image's path, from the folder that was given.


class FrameSource(ABC):
    """A source that has been opened. One thread reads it, and `close` follows once that thread has ended."""

    is_live = False  # If set, the frames come at their own pace, and do not end.
    count: int | None = None

    @abstractmethod
    def frames(self, stopped: threading.Event) -> Iterator[Frame]:
        """Yields the frames. A source that waits for them does so only until `stopped` is set."""

    @abstractmethod
    def notes(self) -> list[str]:
        """Returns a sentence for each thing that went wrong in the reading so far."""

    def close(self) -> None:  # noqa: B027
        pass


class ImageFiles(FrameSource):
    """One image, or all those under a folder but the ones in `excluded`."""

    def __init__(self, source: Path, excluded: Path | None) -> None:
        self._root = source if source.is_dir() else source.parent
        self._files = [source]
        if source.is_dir():
            left_out = excluded and excluded.resolve()
            files = map(Path, images_under(source))
            self._files = [file for file in files if not (left_out and file.resolve().is_relative_to(left_out))]
        self.count = len(self._files)
        self._unreadable: list[str] = []

    def frames(self, stopped: threading.Event) -> Iterator[Frame]:
        for index, file in enumerate(self._files):
            pixels = read_image(str(file))
            if pixels is None:
                self._unreadable.append(str(file))
            else:
                yield Frame(index, pixels, file.relative_to(self._root).as_posix())

    def notes(self) -> list[str]:
        return list(unreadable_notes(self._unreadable))


class Capture(FrameSource):
    """Anything that OpenCV decodes. A live source that is lost is opened again, for as long as it takes."""

    def __init__(self, address: Address, size: tuple[int, int] | None, new_frame: NewFrame) -> None:
        """A camera is asked for frames of `size`, which is a height and a width."""
        self._address = address
        self._size = size
        self._new_frame = new_frame
        self._capture = self._opened()
        if not self._capture.isOpened():
            raise _cannot_open(address)
        stated_count = int(self._capture.get(cv2.CAP_PROP_FRAME_COUNT))
        is_download = address.text.startswith("http") and stated_count > 0
        self.is_live = not (address.says_that_it_ends or is_download)
        self.count = stated_count if stated_count > 0 and not self.is_live else None
        rate = self._capture.get(cv2.CAP_PROP_FPS)
        self.frame_rate = rate if 0 < rate <= _HIGHEST_FRAME_RATE else _USUAL_FRAME_RATE
        self.reconnections = 0
        self._ended_at: int | None = None

    def _opened(self) -> cv2.VideoCapture:
        address = self._address
        match address.kind:
            case Kind.PATH:
                return cv2.VideoCapture(str(Path(address.text).resolve()))
            case Kind.CAMERA:
                capture = cv2.VideoCapture(int(address.text))
                if self._size:
                    capture.set(cv2.CAP_PROP_FRAME_HEIGHT, self._size[0])
                    capture.set(cv2.CAP_PROP_FRAME_WIDTH, self._size[1])
                return capture
        timeouts = [cv2.CAP_PROP_OPEN_TIMEOUT_MSEC, _TIMEOUT_MILLISECONDS]
        timeouts += [cv2.CAP_PROP_READ_TIMEOUT_MSEC, _TIMEOUT_MILLISECONDS]
        # The back end is named, since some of the others print the address that they fail to open.
        if address.kind is Kind.NETWORK:
            return cv2.VideoCapture(address.text, cv2.CAP_FFMPEG, timeouts)
        has_timeouts = (cv2.getVersionMajor(), cv2.getVersionMinor()) >= _FIRST_WITH_GSTREAMER_TIMEOUTS
        return cv2.VideoCapture(address.text, cv2.CAP_GSTREAMER, timeouts if has_timeouts else [])

    def frames(self, stopped: threading.Event) -> Iterator[Frame]:
        for index in itertools.count():
            pixels = self._read()
            if pixels is None and self.is_live:
                if not index:  # A device can open and still give nothing, as a CSI camera does without a pipeline.
                    raise _cannot_open(self._address)
                pixels = self._reconnect(stopped)
            if pixels is None:
                self._ended_at = index
                return
            yield Frame(index, pixels)

    def _reconnect(self, stopped: threading.Event) -> Array | None:
        """Returns the first frame of a new connection, or None if `stopped` is set before there is one."""
        logger.warning("The connection to %s was lost. Trying again.", self._address.name)
        while not stopped.wait(_SECONDS_BETWEEN_TRIES):
            self._capture.release()
            self._capture = self._opened()
            if (pixels := self._read()) is not None:
                self.reconnections += 1
                return pixels
        return None

    def _read(self) -> Array | None:
        was_read, pixels = self._capture.read(self._new_frame())
        return pixels if was_read else None

    def notes(self) -> list[str]:
        if self.count and self._ended_at is not None and self._ended_at < _COUNT_TOLERANCE * self.count:
            return [f"{self._address.name} ends after {self._ended_at} of its {self.count} frames. It may be cut off."]
        return []

    def close(self) -> None:
        self._capture.release()


def open_frames(
    address: Address, size: tuple[int, int] | None, new_frame: NewFrame, excluded: Path | None = None
) -> FrameSource:
    """Opens a source, or raises if it cannot be opened now. Of a folder, the files in `excluded` are left out."""
    if address.kind is Kind.PIPELINE and not cv2.videoio_registry.hasBackend(cv2.CAP_GSTREAMER):
        raise DeploykitError(
            "That is a GStreamer pipeline, and this OpenCV was built without GStreamer.",
            "Uninstall the OpenCV from pip, and use the system's. JetPack's own has GStreamer.",
        )
    path = Path(address.text)
    if address.kind is Kind.PATH and not is_video(path):
        return ImageFiles(path, excluded)
    return Capture(address, size, new_frame)


def _cannot_open(address: Address) -> DeploykitError:
    remedies = {
        Kind.PATH: "Convert it to MP4, or give a folder of frames.",
        Kind.CAMERA: "See which there are with `ls /dev/video*`, and that no other program has it. "
        "A Jetson's CSI camera needs a GStreamer pipeline.",
        Kind.NETWORK: "Check the address, the user name and the password, and that the camera is on.",
        Kind.PIPELINE: "Try it with gst-launch-1.0. It must end in `videoconvert ! video/x-raw,format=BGR ! appsink`.",
    }
    return DeploykitError(f"OpenCV cannot open {address.name}.", remedies[address.kind])
