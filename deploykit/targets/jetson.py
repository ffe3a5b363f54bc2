"""Tells whether this machine has an NVIDIA GPU, and for a Jetson its model, JetPack and power mode."""

import platform
import re
import shutil
import subprocess
from collections.abc import Mapping
from pathlib import Path

RELEASE_FILE = Path("/etc/nv_tegra_release")
DEVICE_TREE_MODEL = Path("/proc/device-tree/model")
CPU_FOLDER = Path("/sys/devices/system/cpu")
# The first release of Linux for Tegra (L4T) that each JetPack came with, the newest first.
_FIRST_L4T_RELEASES = {"jetpack7": (38, 0), "jetpack6": (36, 4), "jetpack6.0": (36, 0), "jetpack5": (34, 0)}
# The same for the kernel. JetPack 6.0 has 5.15.136, and 6.1 has 5.15.148.
_FIRST_KERNELS = {"jetpack7": (6, 8), "jetpack6": (5, 15, 148), "jetpack6.0": (5, 15), "jetpack5": (5, 10)}


def board_target() -> str | None:
    """Returns the name of the target for this Jetson's JetPack, or None if this is not a supported Jetson."""
    text = RELEASE_FILE.read_text() if RELEASE_FILE.is_file() else ""
    if release := re.search(r"R(\d+).*?REVISION: *(\d+)", text):
        return _target_for(release, _FIRST_L4T_RELEASES)
    # A container is not given that file, but it shares the board's kernel.
    if kernel := re.match(r"(\d+)\.(\d+)\.(\d+).*tegra", platform.release()):
        return _target_for(kernel, _FIRST_KERNELS)
    return None


def _target_for(found: re.Match[str], first_versions: Mapping[str, tuple[int, ...]]) -> str | None:
    version = tuple(map(int, found.groups()))
    return next((target for target, first in first_versions.items() if version >= first), None)


def board() -> str | None:
    """Returns this Jetson's model and JetPack, or None if this is not a supported Jetson."""
    target = board_target()
    if target is None:
        return None
    # A container hides the model.
    model = DEVICE_TREE_MODEL.read_text().strip("\0\n") if DEVICE_TREE_MODEL.is_file() else "Jetson"
    return f"{model}, {target}"


def has_gpu() -> bool:
    return board_target() is not None or "GPU " in _output_of("nvidia-smi", "-L")


def power_mode() -> str | None:
    """Returns the power mode that `nvpmodel` reports, such as MAXN or 15W, or None if it reports none."""
    mode = re.search(r"Power Mode: *(\S+)", _output_of("nvpmodel", "-q"))
    return mode[1] if mode else None


def has_cores_turned_off() -> bool:
    return (CPU_FOLDER / "online").read_text() != (CPU_FOLDER / "present").read_text()


def _output_of(program: str, *arguments: str) -> str:
    """Returns what a program prints, or nothing if it is not installed."""
    path = shutil.which(program) or shutil.which(program, path="/usr/sbin")
    if path is None:
        return ""
    return subprocess.run([path, *arguments], capture_output=True, text=True).stdout
