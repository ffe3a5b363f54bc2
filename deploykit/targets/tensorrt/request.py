"""What to build. The Python builder and the `trtexec` line are two spellings of it."""

import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from deploykit.core.options import Precision
from deploykit.core.signature import SMALLEST_SIDE, Port

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Request:
    precision: Precision
    pins: Mapping[str, Precision] | None  # None for a graph whose types say it all.
    inputs: Sequence[Port]
    stride: int = 1

    @property
    def flags(self) -> list[str]:
        """The precisions that a weakly typed builder may use."""
        if self.pins is None or self.precision is Precision.FP32:
            return []
        return ["FP16", "INT8"] if self.precision is Precision.INT8 else ["FP16"]

    @property
    def profile(self) -> dict[str, tuple[Shape, Shape, Shape]]:
        """The least, the usual and the most for each dynamic input: up to the exported batch, and twice the sides."""
        shapes = {}
        for port in (port for port in self.inputs if port.dynamic_axes):
            least, most = list(port.shape), list(port.shape)
            for axis in port.dynamic_axes:
                least[axis] = min(max(self.stride, SMALLEST_SIDE), port.shape[axis]) if axis else 1
                if axis:  # The probe that verifies a small model's engine is more than twice its size.
                    most[axis] = max(2 * port.shape[axis], port.grown(self.stride).shape[axis])
            shapes[port.name] = (tuple(least), port.shape, tuple(most))
        return shapes

    def trtexec(self, model: str, engine: str) -> str:
        """A shell script, for a board whose Python is too old for deploykit."""
        words = [f"--onnx={model}", f"--saveEngine={engine}", *(f"--{flag.lower()}" for flag in self.flags)]
        words.append("--profilingVerbosity=detailed")  # Or `check --engine` cannot see the layers' precisions.
        if self.precision is Precision.FP32:
            words.append("--noTF32")
        elif self.pins is None:
            words.append("--stronglyTyped")
        if self.pins:
            pinned = ",".join(f"{name}:{precision}" for name, precision in self.pins.items())
            words += ["--precisionConstraints=obey", f"--layerPrecisions={pinned}"]
        if wide := ",".join(f"{name}:fp32" for name, pin in (self.pins or {}).items() if pin is Precision.FP32):
            words.append(f"--layerOutputTypes={wide}")
        for index, bound in enumerate(("min", "opt", "max") if self.profile else ()):
            shapes = (f"{name}:{'x'.join(map(str, each[index]))}" for name, each in self.profile.items())
            words.append(f"--{bound}Shapes={','.join(shapes)}")
        command = " \\\n  ".join(["trtexec", *map(shlex.quote, words), '"$@"'])
        return f'#!/bin/sh\ncd "$(dirname "$0")" || exit\nPATH="$PATH:/usr/src/tensorrt/bin"\nexec {command}\n'
