"""The folder for what is kept between runs to save time: TensorRT's timings, and the work of `--speedup`."""

from pathlib import Path

import platformdirs


def cache_folder() -> Path:
    return platformdirs.user_cache_path("deploykit")
