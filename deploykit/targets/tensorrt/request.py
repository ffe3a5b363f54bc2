"""Describes the engine to build, so that the Python builder and the `trtexec` script ask for the same one."""

import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import onnx_ir as ir

from deploykit.core.choices import Precision
from deploykit.core.signature import SMALLEST_SIDE, TensorSpec
from deploykit.onnxkit.nodes import name_of
from deploykit.onnxkit.simulation import pins_of, precision_of
from deploykit.targets.tensorrt.engine import Shape

# A dynamic height or width may grow to this many times the exported one. It is set by judgement: a larger factor takes
# larger images, but the engine holds the memory for its largest shape all the time.
_LARGEST_GROWTH = 2

_SCRIPT_START = """\
#!/bin/sh
cd "$(dirname "$0")" || exit
PATH="$PATH:/usr/src/tensorrt/bin"
# By default the builder may take all of the GPU's memory, which on a Jetson is the system's too. The size is in MiB.
case "$*" in *--memPoolSize*) ;; *) set -- --memPoolSize=workspace:1024 "$@" ;; esac
"""
_REFUSAL_ON_TENSORRT_11 = """\
if command -v trtexec >/dev/null && ! trtexec --help 2>&1 | grep -q -e --fp16; then
  echo "This trtexec has no --fp16, as from TensorRT 11. Use deploykit build, or export with --target tensorrt." >&2
  exit 2
fi
"""


class ProfileShapes(NamedTuple):
    """One input's entry in an optimization profile. The fields have TensorRT's names."""

    min: Shape
    opt: Shape  # The engine is tuned for this shape.
    max: Shape


@dataclass(frozen=True)
class Request:
    """The precisions and the input shapes that an engine is built for."""

    precision: Precision
    # The precisions that the builder must obey, by node. It is None for a strongly typed graph.
    pins: Mapping[str, Precision] | None
    inputs: Sequence[TensorSpec]
    stride: int = 1  # A dynamic height or width must be a multiple of this.
    with_integer_outputs: frozenset[str] = frozenset()  # The names of the nodes, such as a TopK, that have one.

    @classmethod
    def for_model(cls, model: ir.Model, inputs: Sequence[TensorSpec], stride: int) -> "Request":
        with_integer_outputs = frozenset(
            name_of(node) for node in model.graph if any(value.dtype != ir.DataType.FLOAT for value in node.outputs)
        )
        return cls(precision_of(model), pins_of(model), inputs, stride, with_integer_outputs)

    @property
    def is_strongly_typed(self) -> bool:
        return self.pins is None

    @property
    def precision_flags(self) -> list[str]:
        """The names of the `BuilderFlag`s that let a weakly typed builder use precisions below FP32."""
        if self.is_strongly_typed or self.precision is Precision.FP32:
            return []
        return ["FP16", "INT8"] if self.precision is Precision.INT8 else ["FP16"]

    @property
    def profile(self) -> dict[str, ProfileShapes]:
        """The optimization profile. It has an entry for each dynamic input, and is empty if there is none."""
        return {spec.name: self._profile_shapes(spec) for spec in self.inputs if spec.dynamic_axes}

    def _profile_shapes(self, spec: TensorSpec) -> ProfileShapes:
        smallest = list(spec.shape)
        largest = list(spec.shape)
        for axis in spec.dynamic_axes:
            if axis == 0:  # The batch runs from 1 up to the exported one.
                smallest[axis] = 1
                continue
            exported = spec.shape[axis]
            smallest[axis] = min(max(self.stride, spec.smallest_side or SMALLEST_SIDE), exported)
            # The gate also runs the engine at a grown size, which for a small model is more than twice its own.
            grown = spec.grown(self.stride).shape[axis]
            largest[axis] = max(_LARGEST_GROWTH * exported, grown)
        return ProfileShapes(tuple(smallest), spec.shape, tuple(largest))

    def trtexec_script(self, model_file: str, engine_file: str) -> str:
        """Returns a shell script that builds the engine, for a board whose Python is too old for deploykit."""
        arguments = [f"--onnx={model_file}", f"--saveEngine={engine_file}"]
        arguments += [f"--{flag.lower()}" for flag in self.precision_flags]
        # Without this, `check --engine` cannot see the layers' precisions.
        arguments.append("--profilingVerbosity=detailed")
        if self.precision is Precision.FP32:
            arguments.append("--noTF32")
        elif self.is_strongly_typed:
            arguments.append("--stronglyTyped")
        arguments += self._pin_arguments()
        arguments += self._profile_arguments()
        command = " \\\n  ".join(["trtexec", *map(shlex.quote, arguments), '"$@"'])
        guard = _REFUSAL_ON_TENSORRT_11 if self.precision_flags else ""
        return f"{_SCRIPT_START}{guard}exec {command}\n"

    def _pin_arguments(self) -> list[str]:
        if not self.pins:
            return []
        precisions = ",".join(f"{name}:{precision}" for name, precision in self.pins.items())
        arguments = ["--precisionConstraints=obey", f"--layerPrecisions={precisions}"]
        # trtexec gives one type to all of a layer's outputs, and TensorRT refuses FP32 for a TopK's indices.
        in_fp32 = (name for name, pin in self.pins.items() if pin is Precision.FP32)
        output_types = ",".join(f"{name}:fp32" for name in in_fp32 if name not in self.with_integer_outputs)
        if output_types:
            arguments.append(f"--layerOutputTypes={output_types}")
        return arguments

    def _profile_arguments(self) -> list[str]:
        profile = self.profile
        if not profile:
            return []
        arguments = []
        for bound in ProfileShapes._fields:
            entries = [f"{name}:{_shape_text(getattr(shapes, bound))}" for name, shapes in profile.items()]
            arguments.append(f"--{bound}Shapes={','.join(entries)}")
        return arguments


def _shape_text(shape: Shape) -> str:
    return "x".join(map(str, shape))
