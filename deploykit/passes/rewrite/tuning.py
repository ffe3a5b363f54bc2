"""`--tune`: close calls between equal forms are settled by timing both on the target's own runtime."""

from functools import partial

import numpy as np
import onnx_ir as ir

from deploykit.core.errors import DeploykitError
from deploykit.core.parallel import POOLED_THREADS
from deploykit.core.plan import Plan
from deploykit.core.record import Tensors
from deploykit.core.runtime import Runtime
from deploykit.core.signature import TensorSpec
from deploykit.core.timing import UNDISTURBED_PERCENTILE, seconds_taken, take_turns
from deploykit.onnxkit.nodes import fixed_sizes, name_of, shape_of
from deploykit.passes.rewrite.results import Timing
from deploykit.targets import runtimes
from deploykit.targets.base import Target

# These three are set by judgement. They trade the length of the search against its noise.
_SECONDS = 0.02
_FEWEST_RUNS = 15
_NOISE = 0.05  # A smaller difference than this share is not believed.


def require_tunable(target: Target) -> None:
    if not runtimes.runs_here(target):
        raise DeploykitError(
            f"--tune times forms on the target's own runtime, and deploykit cannot run {target.name} engines here.",
            "Drop --tune, and the target's cost model chooses the forms; or export on the device.",
        )


class RuntimeTimer:
    """A measured cost model, which keeps its timings for the summary."""

    def __init__(self, target: Target) -> None:
        self._target = target
        self.timings: list[Timing] = []

    def __call__(self, what: str, before: ir.Model, after: ir.Model, /) -> float | None:
        measurements = [partial(seconds_taken, self._load(model), _random_feeds(model)) for model in (before, after)]
        seconds = take_turns(measurements, seconds=_SECONDS, fewest=_FEWEST_RUNS)
        old, new = (1e6 * np.percentile(seconds, UNDISTURBED_PERCENTILE, axis=1)).tolist()
        self.timings.append(Timing(what=what, before=old, after=new, faster=new < old * (1 - _NOISE)))
        return float(old - new) if abs(old - new) > _NOISE * old else None

    def _load(self, model: ir.Model) -> Runtime:
        inputs = [_spec_of(value) for value in model.graph.inputs]
        plan = Plan.all_in(self._target.precisions[0])
        # Timings on all the cores at once are mostly noise.
        return runtimes.for_timing(self._target, model, plan, inputs, POOLED_THREADS)


def _spec_of(value: ir.Value) -> TensorSpec:
    dynamic_axes = tuple(axis for axis, size in enumerate(fixed_sizes(value)) if size is None)
    return TensorSpec(name=name_of(value), shape=shape_of(value), dynamic_axes=dynamic_axes)


def _random_feeds(model: ir.Model) -> Tensors:
    rng = np.random.default_rng(0)
    feeds = {}
    for value in model.graph.inputs:
        dtype = value.dtype or ir.DataType.FLOAT
        feeds[name_of(value)] = rng.random(shape_of(value)).astype(dtype.numpy())
    return feeds
