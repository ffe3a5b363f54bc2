"""Tells whether this machine is a Jetson, and which JetPack it runs."""

import re
from pathlib import Path

RELEASE_FILE = Path("/etc/nv_tegra_release")
_FIRST_L4T_RELEASES = {"jetpack7": 38, "jetpack6": 36, "jetpack5": 34}


def board_target() -> str | None:
    release = re.search(r"R(\d+)", RELEASE_FILE.read_text()) if RELEASE_FILE.is_file() else None
    return release and next((name for name, first in _FIRST_L4T_RELEASES.items() if int(release[1]) >= first), None)
