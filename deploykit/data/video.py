"""Reads a video as a dataset. Neighbouring frames are nearly one image, so it is split by time and never at random."""

import math
import threading
from pathlib import Path

import cv2

from deploykit.core.errors import DeploykitError
from deploykit.core.record import Array
from deploykit.data.dataset import Dataset, index_of, item_in

_VIDEO_SUFFIXES = frozenset(
    {".avi", ".flv", ".h264", ".h265", ".m4v", ".mkv", ".mov", ".mp4", ".mpeg", ".mpg", ".mts", ".ts", ".webm", ".wmv"}
)
# These are set by judgement.
_MOST_FRAMES = 600  # This fills the calibration pool and leaves frames to judge by. Each frame costs a seek.
_TRAIN_ENDS = 0.65  # The frames up to this share of the video calibrate.
_VAL_STARTS = 0.7  # The frames from here judge. The gap keeps them from resembling the last ones that calibrate.


def is_video(path: Path) -> bool:
    return path.is_file() and path.suffix.lower() in _VIDEO_SUFFIXES


def open_video(path: Path) -> tuple[cv2.VideoCapture, int]:
    """Returns the opened video and its number of frames."""
    capture = cv2.VideoCapture(str(path.resolve()))
    count = int(capture.get(cv2.CAP_PROP_FRAME_COUNT))
    if count < 2:
        raise DeploykitError(
            f"{path} is not a video that OpenCV can read.", "Convert it to MP4, or give a folder of frames."
        )
    return capture, count


def read_video(path: Path) -> Dataset:
    """Returns a dataset of frames that are evenly spaced through the video."""
    capture, count = open_video(path)
    one_reader = threading.Lock()

    def read_frame(item: str) -> Array | None:
        with one_reader:
            capture.set(cv2.CAP_PROP_POS_FRAMES, index_of(item))
            was_read, frame = capture.read()
        return frame if was_read else None

    spacing = math.ceil(count / _MOST_FRAMES)
    frames = [item_in(path, index) for index in range(0, count, spacing)]
    train = frames[: int(len(frames) * _TRAIN_ENDS)]
    val = frames[int(len(frames) * _VAL_STARTS) :]
    return Dataset(path, train, val, read=read_frame)
