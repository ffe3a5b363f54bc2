"""Where timings are kept between builds."""

from pathlib import Path

import platformdirs


def cache_folder() -> Path:
    return platformdirs.user_cache_path("deploykit")
