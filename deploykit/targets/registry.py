"""The list of targets."""

from pathlib import Path

from deploykit.core.errors import DeploykitError
from deploykit.targets import jetson
from deploykit.targets.base import Target
from deploykit.targets.device import DeviceTarget
from deploykit.targets.ncnn.target import Ncnn
from deploykit.targets.onnxruntime.target import OnnxRuntime
from deploykit.targets.openvino.target import OpenVino
from deploykit.targets.tensorrt.target import JetPack5, JetPack6, JetPack7, JetPack60, TensorRT

TARGETS: dict[str, Target] = {
    target.name: target
    for target in (
        JetPack5(),
        JetPack60(),
        JetPack6(),
        JetPack7(),
        TensorRT(),
        OnnxRuntime(),
        OpenVino(),
        Ncnn(),
    )
}


def target_named(name: str | None) -> Target:
    """With no name, it returns a Jetson's own JetPack, and JetPack 6 on any other machine."""
    name = name or jetson.board_target() or JetPack6.name
    if name not in TARGETS:
        raise DeploykitError(f"There is no target called {name}.", f"Choose one of: {', '.join(TARGETS)}.")
    return TARGETS[name]


def built_files(folder: Path) -> list[Path]:
    """Returns the engines that any target may have built in a bundle, with their records."""
    devices = [target for target in TARGETS.values() if isinstance(target, DeviceTarget)]
    patterns = {pattern for target in devices for pattern in target.engine_patterns()}
    return [path for pattern in patterns for name in (pattern, f"{pattern}.json") for path in folder.glob(name)]
