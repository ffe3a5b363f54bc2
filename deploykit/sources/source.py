"""Defines the `Source` that every kind of model is loaded into, and what the loaders share."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import onnx_ir as ir

from deploykit.core import sizes
from deploykit.core.choices import Resize
from deploykit.core.errors import DeploykitError
from deploykit.core.runtime import Runner
from deploykit.core.signature import Preprocessing, TensorSpec
from deploykit.data.preprocess import placement_of
from deploykit.onnxkit import files, provenance
from deploykit.sources.options import SourceOptions
from deploykit.tasks.registry import TASKS

# Every traced graph has this opset, so the passes know one form of each operator. Each weakly typed TensorRT reads it.
OPSET = 17
DYNAMIC_AXES = {0: "batch", 2: "height", 3: "width"}


@dataclass(frozen=True)
class Hints:
    """What the file, or its architecture, says about how the model is used. The user's options override these."""

    size: tuple[int, int] | None = None
    task: str | None = None
    names: tuple[str, ...] = ()
    stride: int = 1
    keypoints: tuple[int, int] | None = None
    preprocessing: Preprocessing | None = None
    dataset: str | None = None
    score: float | None = None  # Training measured this on `dataset` and at `size`. It is in points.
    notes: tuple[str, ...] = ()  # These tell the user what the loader assumed.


@dataclass(frozen=True)
class Source:
    """A loaded model: its traced graph, and the reference that the gate compares every later graph with."""

    traced_model: ir.Model
    reference: Runner
    inputs: tuple[TensorSpec, ...]
    hints: Hints
    has_own_reference: bool  # This is false when the reference only runs the traced graph, which then needs no check.
    # At these lines of code, the trace kept one outcome of a test of the input's values.
    frozen_branches: tuple[str, ...] = ()
    name: str = ""
    file: Path | None = None  # This is None for a module in memory.

    @property
    def takes_images(self) -> bool:
        return len(self.inputs) == 1 and self.inputs[0].is_image


def with_edited_graph(source: Source, model: ir.Model, reference: Runner) -> Source:
    """Returns the source with `model`, a copy of its graph that has new nodes, and a reference that matches it.

    It sorts `model` in place, and records where the new nodes came from. The reference is no longer the graph itself,
    even for an ONNX file, so the gate will compare the two.
    """
    model.graph.sort()
    provenance.stamp(model.graph)
    return replace(source, traced_model=files.inferred(model), reference=reference, has_own_reference=True)


def as_pair(recorded: object) -> tuple[int, int] | None:
    """Reads a pair that a file records as one integer or as a list of them. It returns None for anything else."""
    numbers: Sequence[Any] = recorded if isinstance(recorded, list | tuple) else [recorded]
    if not numbers or not all(isinstance(number, int) for number in numbers):
        return None
    return numbers[0], numbers[-1]


def as_names(recorded: object) -> tuple[str, ...]:
    """Reads the class names that a file records as a list, or as a dictionary from index to name."""
    if isinstance(recorded, dict):
        return tuple(str(recorded[index]) for index in sorted(recorded))
    if isinstance(recorded, list | tuple):
        return tuple(map(str, recorded))
    return ()


def as_task(recorded: object) -> str | None:
    """Returns the task that a file records, if it is one that deploykit has."""
    return next((name for task in TASKS for name in task.task_names if name == recorded), None)


def round_up(side: int, stride: int) -> int:
    return math.ceil(side / stride) * stride


def fits_frames(hints: Hints, options: SourceOptions) -> bool:
    """Returns whether there is a --frame, and the model takes letterboxed images of any multiple of its stride."""
    resize = options.resize or (hints.preprocessing.resize if hints.preprocessing else Resize.LETTERBOX)
    return options.frame_size is not None and hints.stride > 1 and resize in (Resize.LETTERBOX, Resize.PAD)


def fitted_to_frame(size: tuple[int, int], hints: Hints, options: SourceOptions) -> tuple[int, int]:
    """Returns the least size that holds a --frame, once that is letterboxed into `size`. 1080p at 640 is 384 by 640."""
    if options.frame_size is None or not fits_frames(hints, options):
        return size
    placement = placement_of(options.frame_size, size, Preprocessing(resize=Resize.LETTERBOX))
    return round_up(placement.height, hints.stride), round_up(placement.width, hints.stride)


def require_input_size(specs: Iterable[TensorSpec]) -> None:
    """Refuses inputs that are too large to allocate."""
    values = sum(math.prod(spec.shape) for spec in specs)
    sizes.require_at_most(sizes.INPUT_VALUES, values, "The number of input values", "Use a smaller --imgsz or --batch.")


def require_no_arch(options: SourceOptions, holder: object) -> None:
    """Refuses `--arch` for a model that is not a state dict. `holder` names that model in the message."""
    if options.arch is not None:
        raise DeploykitError(f"{holder} holds a whole network, so --arch has no use.", "Drop --arch.")
