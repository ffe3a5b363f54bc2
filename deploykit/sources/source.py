"""What a model file turns into."""

from dataclasses import dataclass
from typing import Any

import onnx_ir as ir

from deploykit.core.options import TaskName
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


@dataclass(frozen=True)
class Source:
    raw: ir.Model  # Traced, and otherwise untouched.
    reference: Runner
    inputs: tuple[Port, ...]
    hints: Hints
    traced: bool  # False when the reference is the raw graph itself.


def as_pair(numbers: object) -> tuple[int, int] | None:
    sides: list[Any] = list(numbers) if isinstance(numbers, list | tuple) else [numbers]
    return (sides[0], sides[-1]) if sides and all(isinstance(side, int) for side in sides) else None


def as_names(names: object) -> tuple[str, ...]:
    if isinstance(names, dict):
        names = [names[index] for index in sorted(names)]
    return tuple(map(str, names)) if isinstance(names, list | tuple) else ()


def as_task(task: object) -> TaskName | None:
    return next((name for name in TaskName if name.value == task), None)
