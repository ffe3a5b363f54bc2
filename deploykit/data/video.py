"""A video as a dataset. Neighbouring frames are nearly one image, so it is split by time and never at random."""

from pathlib import Path

import cv2

from deploykit.core.errors import DeploykitError
from deploykit.core.record import Array
from deploykit.data.dataset import Dataset

VIDEO_SUFFIXES = frozenset({".avi", ".m4v", ".mkv", ".mov", ".mp4", ".webm"})
_MOST_FRAMES = 600
_CALIBRATES_UNTIL, _JUDGES_FROM = 0.65, 0.7


def open_video(path: Path) -> tuple[cv2.VideoCapture, int]:
    """With its number of frames."""
    capture = cv2.VideoCapture(str(path.resolve()))
    count = int(capture.get(cv2.CAP_PROP_FRAME_COUNT))
    if count < 2:
        raise DeploykitError(
            f"{path} is not a video that OpenCV can read.", "Convert it to MP4, or give a folder of frames."
        )
    return capture, count


def read_video(path: Path) -> Dataset:
    capture, count = open_video(path)

    def read_frame(item: str) -> Array | None:
        capture.set(cv2.CAP_PROP_POS_FRAMES, int(item.rpartition("#")[2]))
        found, frame = capture.read()
        return frame if found else None

    frames = [f"{path}#{index}" for index in range(0, count, -(-count // _MOST_FRAMES))]
    train, val = frames[: int(len(frames) * _CALIBRATES_UNTIL)], frames[int(len(frames) * _JUDGES_FROM) :]
    return Dataset(path, train, val, read=read_frame)
