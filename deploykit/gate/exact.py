"""Compares the float graphs that lead to the exported model with the reference, under the limits of FP32."""

from collections.abc import Iterable
from itertools import chain

import numpy as np
import onnx_ir as ir

from deploykit.core.choices import Precision
from deploykit.core.runtime import Runner
from deploykit.data.probes import probes_of_other_sizes
from deploykit.gate import limits
from deploykit.gate.candidates import float_candidate
from deploykit.gate.comparison import Comparison
from deploykit.gate.policy import Policy
from deploykit.gate.samples import Expected, where_defined
from deploykit.tasks.base import Task
from deploykit.tasks.end_to_end import EndToEndDetection

_UNTRACEABLE = "The forward does something that a trace cannot record. Keep its sizes and values in tensors."
_FROZEN_SIZE = "The forward branches on a size, or makes a number of it, and a trace freezes that. Drop --dynamic."
# Set by judgement, at eight times FP32's machine epsilon, to stand for the rounding by which two runtimes differ.
_PERTURBATION = 1 + 2**-20
_EXACT = Policy(Precision.FP32)


def of_trace(traced_model: ir.Model, task: Task, cases: Iterable[Expected]) -> Comparison:
    """Compares the traced graph, which shows whether the trace recorded all that the forward does."""
    candidate = float_candidate("trace", "the traced graph", traced_model, _UNTRACEABLE)
    return Comparison(candidate, task, _EXACT, cases)


def of_float_graph(model: ir.Model, task: Task, cases: Iterable[Expected], remedy: str) -> Comparison:
    """Compares the graph that a bundle holds as float.onnx."""
    candidate = float_candidate("float", "float.onnx", model, remedy)
    return Comparison(candidate, task, _EXACT, cases)


def of_unpruned_graph(model: ir.Model, task: Task, cases: Iterable[Expected], remedy: str) -> Comparison:
    """Compares the graph that a pruned bundle holds to stand in for the reference."""
    return Comparison(float_candidate("unpruned", "unpruned.onnx", model, remedy), task, _EXACT, cases)


def after_stage(stage: str, model: ir.Model, task: Task, cases: Iterable[Expected]) -> Comparison:
    """Compares the graph that an exact stage left, where a later stage has changed it again."""
    candidate = float_candidate(stage.replace(" ", "_"), f"the graph after '{stage}'", model, blaming(stage))
    return Comparison(candidate, task, _EXACT, cases)


def blaming(stage: str) -> str:
    """Returns the remedy for a failure that lies in one of deploykit's own exact stages."""
    return f"The stage '{stage}' must not change the outputs, and it has. Please report this model."


def at_other_sizes(model: ir.Model, reference: Runner, task: Task, seed: int) -> list[Comparison]:
    """Returns one comparison for a dynamic graph, on probes of other sizes, and none for a graph of one size."""
    defined = where_defined(reference, probes_of_other_sizes(task.signature, seed))
    cases = (case for case in defined if _has_every_row(case, task) and _is_well_conditioned(case, reference, task))
    first = next(cases, None)  # The others stay in the generator, since these probes can be large.
    if first is None:
        return []
    candidate = float_candidate("sizes", "the dynamic graph, at other sizes", model, _FROZEN_SIZE)
    return [Comparison(candidate, task, _EXACT, chain([first], cases))]


def _has_every_row(case: Expected, task: Task) -> bool:
    """Returns False for an input that is too small to fill the rows of an end-to-end head.

    The graph refuses such an input with an error, which misleads nobody.
    """
    if not isinstance(task, EndToEndDetection):
        return True
    spec = task.signature.outputs[0]
    return bool(case.outputs[spec.name].shape[1] >= spec.shape[1])


def _is_well_conditioned(case: Expected, reference: Runner, task: Task) -> bool:
    """Returns whether the reference's outputs stay put when the last digits of its input change.

    Far from the size that it was trained at, a model may magnify those digits. No two runtimes would agree there.
    """
    feeds = case.batch.feeds
    perturbed_feeds = {name: values * _PERTURBATION for name, values in feeds.items() if values.dtype.kind == "f"}
    perturbed = reference(feeds | perturbed_feeds)
    if any(perturbed[name].shape != values.shape for name, values in case.outputs.items()):
        return False
    for part, perturbed_part in task.paired_parts(case.outputs, perturbed).values():
        if not part.size:
            continue
        values = part.astype(float)
        change = np.abs(values - perturbed_part).max()
        allowed = limits.LIMITS["fp32.typical_error"] * np.abs(values).max()
        if not change <= allowed:  # A NaN is never within the limit.
            return False
    return True
