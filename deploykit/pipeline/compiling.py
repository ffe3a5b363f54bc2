"""Makes a graph runnable on a target's own runtime, on this machine, for `--tune` and `bench --against`."""

from collections.abc import Callable, Sequence
from functools import partial

import onnx_ir as ir

from deploykit.core.errors import DeploykitError
from deploykit.core.options import BuildOptions, Precision
from deploykit.core.parallel import POOLED_THREADS
from deploykit.core.plan import Plan
from deploykit.core.signature import Port
from deploykit.core.target import Runtime, TargetSpec
from deploykit.onnxkit.nodes import fixed_sizes, name_of, shape_of
from deploykit.onnxkit.simulation import pins_of
from deploykit.pipeline.build import can_build_here, plan_for_this_device
from deploykit.precision.lowering import lower
from deploykit.targets import backend_of, in_one_of
from deploykit.targets.tensorrt import library
from deploykit.targets.tensorrt.request import Request
from deploykit.targets.tensorrt.runtime import EngineRuntime


def compiled(model: ir.Model, plan: Plan, target: TargetSpec, inputs: Sequence[Port], threads: int | None) -> Runtime:
    if not target.builds_engine:
        backend, lowered = backend_of(target), lower(model, plan, target)
        return backend.load(lowered, backend.convert(lowered), threads)
    trt = library.load(rtx=False)
    lowered = lower(model, plan, in_one_of(library.dialects(trt), target))
    request = Request(plan.precision, pins_of(lowered), inputs)
    return EngineRuntime(trt, plan_for_this_device(trt, lowered, request, BuildOptions()))


def compiler_for(target: TargetSpec) -> Callable[[ir.Model], Runtime]:
    if target.builds_engine and not can_build_here(target):
        raise DeploykitError(
            f"--tune times forms on the target's own runtime, and deploykit cannot run {target.name} engines here.",
            "Drop --tune, and the target's cost model chooses the forms; or export on the device.",
        )
    return partial(_for_timing, target)


def _for_timing(target: TargetSpec, model: ir.Model) -> Runtime:
    inputs = [
        Port(
            name=name_of(value),
            shape=shape_of(value),
            dynamic_axes=tuple(axis for axis, size in enumerate(fixed_sizes(value)) if size is None),
        )
        for value in model.graph.inputs
    ]
    plan = Plan(Precision.FP16 if target.builds_engine else Precision.FP32)
    return compiled(model, plan, target, inputs, POOLED_THREADS)  # Timings on all cores at once are mostly noise.
