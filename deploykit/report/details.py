"""Gathers what report.html shows beyond a result. It is too large, or too particular to one run, to be stored."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import onnx_ir as ir

from deploykit.core.choices import Precision
from deploykit.core.pconv import PConvBlock
from deploykit.core.plan import LayerPlan, Plan
from deploykit.gate import profile
from deploykit.gate.comparison import Outlier
from deploykit.gate.verdict import Judgement
from deploykit.onnxkit.audit import is_int8
from deploykit.onnxkit.nodes import name_of
from deploykit.onnxkit.provenance import label
from deploykit.onnxkit.shapes import annotate_shapes
from deploykit.onnxkit.work import multiply_adds
from deploykit.tasks.base import Task


class Layer(NamedTuple):
    """One entry of the page's map of layers."""

    module: str
    multiply_adds: int
    precision: Precision
    reason: str  # It says why the plan chose that precision, and may be empty.


@dataclass(frozen=True)
class ReportDetails:
    """The data behind the page's pictures and charts. The page leaves out a section that has none."""

    task: Task
    outliers: Sequence[Outlier]
    layers: Sequence[Layer] = ()
    errors: Sequence[profile.ModuleError] = ()  # They run from the input to the output.
    pconvs: Sequence[profile.PConvHistograms] = ()


def report_details(judgement: Judgement, blocks: Sequence[PConvBlock]) -> ReportDetails:
    """Runs the judgement's graphs on one input to measure their inner tensors, and notes their shapes in the graph."""
    comparison = judgement.exported
    if comparison.run_error:
        return ReportDetails(comparison.task, comparison.outliers)
    candidate_graph = comparison.candidate.graph
    precision = comparison.policy.precision
    example = judgement.example

    if judgement.planned:
        float_graph, plan = judgement.planned
        annotate_shapes(float_graph, example)
        layers = _layers(float_graph, plan, precision)
    else:
        float_graph = judgement.reference_graph
        annotate_shapes(candidate_graph, example)
        layers = _layers(candidate_graph, None, precision)

    if precision is Precision.FP32 and (comparison.passed or comparison.policy.pruned):
        return ReportDetails(comparison.task, comparison.outliers, layers)  # There is no error to follow.
    errors = profile.errors_along_network(float_graph, candidate_graph, example)
    pconvs = list(profile.pconv_histograms(judgement.reference_graph, blocks, example))
    return ReportDetails(comparison.task, comparison.outliers, layers, errors, pconvs)


def _layers(model: ir.Model, plan: Plan | None, precision: Precision) -> list[Layer]:
    """Returns the nodes that multiply and add, and any others whose precision the plan gives a reason for."""
    layers = []
    for node in model.graph:
        layer_plan = plan.layer(name_of(node)) if plan else LayerPlan(precision=_precision_in_file(node, precision))
        layer = Layer(label(node), multiply_adds(node), layer_plan.precision, layer_plan.reason)
        if layer.multiply_adds or layer.reason:
            layers.append(layer)
    return layers


def _precision_in_file(node: ir.Node, file_precision: Precision) -> Precision:
    """Returns the precision of a node in another exporter's file, which comes with no plan."""
    if is_int8(node):
        return Precision.INT8
    return Precision.FP32 if file_precision is Precision.INT8 else file_precision
