"""Stand-ins for TensorRT and CUDA, for machines that have neither.

They use none of deploykit's code to compute or to inspect, so a test that verifies an engine compares two independent
implementations. They say nothing about the arithmetic or the speed of the real TensorRT.
"""

import sys
from pathlib import Path

from stand_ins.cuda import Cuda
from stand_ins.tensorrt import NAMES, TensorRT

__all__ = ["NAMES", "Cuda", "TensorRT", "install"]


def install(monkeypatch, version, *, cuda=True):
    """Makes this machine a JetPack 6 board with this version of TensorRT, and returns the stand-in for TensorRT."""
    from deploykit.targets import jetson

    gpu = Cuda() if cuda else None
    tensorrt = TensorRT(version, gpu)
    # None in `sys.modules` makes an import fail.
    cuda_modules = gpu.modules if gpu else dict.fromkeys(["cuda", "cuda.bindings", "cuda.bindings.driver"])
    for name, module in {"tensorrt": tensorrt.trt, **cuda_modules}.items():
        monkeypatch.setitem(sys.modules, name, module)
    Path("release").write_text("# R36 (release), REVISION: 4.3, GCID: 1, BOARD: generic, EABI: aarch64\n")
    monkeypatch.setattr(jetson, "RELEASE_FILE", Path("release").resolve())
    monkeypatch.setenv("XDG_CACHE_HOME", str(Path("cache").resolve()))  # The user's own cache stays untouched.
    return tensorrt
