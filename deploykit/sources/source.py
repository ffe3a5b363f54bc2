"""What a model file turns into."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx_ir as ir

from deploykit.core import sizes
from deploykit.core.errors import DeploykitError
from deploykit.core.options import SourceOptions, TaskName
from deploykit.core.signature import Port, Preprocessing
from deploykit.core.target import Runner

OPSET = 17
DYNAMIC_AXES = {0: "batch", 2: "height", 3: "width"}


@dataclass(frozen=True)
class Hints:
    """What the file, or its architecture, says about how the model is used. The user's options override these."""

    size: tuple[int, int] | None = None
    task: TaskName | None = None
    names: tuple[str, ...] = ()
    stride: int = 1
    keypoints: tuple[int, int] | None = None
    preprocessing: Preprocessing | None = None
    dataset: str | None = None
    score: float | None = None  # On that dataset and at that size, in points.
    notes: tuple[str, ...] = ()  # What was assumed in loading it.


@dataclass(frozen=True)
class Source:
    raw: ir.Model  # Traced, and otherwise untouched.
    reference: Runner
    inputs: tuple[Port, ...]
    hints: Hints
    traced: bool  # False when the reference is the raw graph itself.
    frozen: tuple[str, ...] = ()  # The lines of code where the trace kept one outcome of a test of values.
    name: str = ""
    file: Path | None = None  # None for a module in memory.


def as_pair(numbers: object) -> tuple[int, int] | None:
    sides: list[Any] = list(numbers) if isinstance(numbers, list | tuple) else [numbers]
    return (sides[0], sides[-1]) if sides and all(isinstance(side, int) for side in sides) else None


def as_names(names: object) -> tuple[str, ...]:
    if isinstance(names, dict):
        names = [names[index] for index in sorted(names)]
    return tuple(map(str, names)) if isinstance(names, list | tuple) else ()


def as_task(task: object) -> TaskName | None:
    return next((name for name in TaskName if name.value == task), None)


def require_input_size(ports: Iterable[Port]) -> None:
    values = sum(math.prod(port.shape) for port in ports)
    sizes.require_at_most(sizes.INPUT_VALUES, values, "The number of input values", "Use a smaller --imgsz or --batch.")


def require_no_arch(options: SourceOptions, holder: object) -> None:
    if options.arch is not None:
        raise DeploykitError(f"{holder} holds a whole network, so --arch has no use.", "Drop --arch.")
