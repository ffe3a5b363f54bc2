"""What the page shows beyond a result. It is too large, or too particular to a run, to be stored."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from deploykit.core.plan import LayerPlan
from deploykit.gate.comparison import Outlier
from deploykit.gate.profile import Join
from deploykit.tasks.base import Task


class Layer(NamedTuple):
    module: str
    work: int
    plan: LayerPlan


@dataclass(frozen=True)
class Evidence:
    task: Task
    outliers: Sequence[Outlier]
    layers: Sequence[Layer] = ()
    errors: Sequence[tuple[str, float]] = ()  # Along the network.
    joins: Sequence[Join] = ()
