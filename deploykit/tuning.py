"""`--tune`: close calls between forms are settled by timing both on the target's own runtime."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from deploykit.core.record import Tensors
from deploykit.core.results import Timing
from deploykit.core.target import Runner
from deploykit.onnxkit.nodes import name_of, shape_of

_SECONDS, _FEWEST_RUNS = 0.02, 15
_NOISE = 0.05  # A smaller difference than this share is not believed.


@dataclass
class Stopwatch:
    """A `Referee` that keeps its timings."""

    compile: Callable[[ir.Model], Runner]
    timings: list[Timing] = field(default_factory=list)

    def __call__(self, what: str, before: ir.Model, after: ir.Model, /) -> float | None:
        old, new = self._microseconds([before, after])
        self.timings.append(Timing(what=what, before=old, after=new, faster=new < old * (1 - _NOISE)))
        return old - new if abs(old - new) > _NOISE * old else None

    def _microseconds(self, models: Sequence[ir.Model]) -> list[float]:
        """Runs take turns, so that a busy moment slows both alike."""
        jobs = [(self.compile(model), _feeds(model)) for model in models]
        rounds: list[list[float]] = []
        deadline = time.perf_counter() + _SECONDS
        while len(rounds) < _FEWEST_RUNS or time.perf_counter() < deadline:
            rounds.append([_seconds(*job) for job in jobs])
        return [float(each) * 1e6 for each in np.percentile(rounds, 20, axis=0)]


def _feeds(model: ir.Model) -> Tensors:
    rng = np.random.default_rng(0)
    typed = ((each, each.dtype or ir.DataType.FLOAT) for each in model.graph.inputs)
    return {name_of(each): rng.random(shape_of(each)).astype(dtype.numpy()) for each, dtype in typed}


def _seconds(runner: Runner, feeds: Tensors) -> float:
    start = time.perf_counter()
    runner(feeds)
    return time.perf_counter() - start
