"""Holds the graphs ahead of the final one to the reference. Each of them should be exact."""

from collections.abc import Iterable
from itertools import chain

import onnx_ir as ir

from deploykit.core.options import Precision
from deploykit.core.target import Runner
from deploykit.gate import samples
from deploykit.gate.candidates import exact
from deploykit.gate.comparison import Comparison
from deploykit.gate.policy import Policy
from deploykit.gate.samples import Expected
from deploykit.tasks.base import Task

REWRITE_AT_FAULT = "A rewrite is at fault. Please report this model."
_UNTRACEABLE = "The forward does something that a trace cannot record. Keep its sizes and values in tensors."
_FROZEN_SIZE = "The forward branches on a size, or makes a number of it, and a trace freezes that. Drop --dynamic."
_EXACT = Policy(Precision.FP32)


def of_trace(raw: ir.Model, task: Task, cases: Iterable[Expected]) -> Comparison:
    return Comparison(exact("trace", "the traced graph", raw, _UNTRACEABLE), task, _EXACT, cases)


def of_float_graph(model: ir.Model, task: Task, cases: Iterable[Expected], remedy: str) -> Comparison:
    return Comparison(exact("float", "float.onnx", model, remedy), task, _EXACT, cases)


def at_other_sizes(model: ir.Model, reference: Runner, task: Task, seed: int) -> list[Comparison]:
    """Returns one comparison for a dynamic graph, and none for a graph of one size."""
    cases = samples.at_other_sizes(reference, task.signature, seed)
    if (first := next(cases, None)) is None:
        return []
    candidate = exact("sizes", "the dynamic graph, at other sizes", model, _FROZEN_SIZE)
    return [Comparison(candidate, task, _EXACT, chain([first], cases))]
