"""Compares the precisions that an engine's layers really got with the ones that the plan pins."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence

import onnx_ir as ir

from deploykit.core.checks import Check
from deploykit.core.choices import Precision
from deploykit.core.errors import DeploykitError, counted, listing
from deploykit.core.plan import Plan
from deploykit.onnxkit.audit import Int8Fusion
from deploykit.onnxkit.nodes import depending_on_input, name_of
from deploykit.onnxkit.operators import Trait, has_trait
from deploykit.onnxkit.provenance import label, origin_of
from deploykit.targets.results import EngineAudit, EngineLayer

# Each pattern matches a family of the inspector's layer types.
_MATRIX_LAYER = re.compile("conv|correlation|gemm|matrixmultiply|fullyconnected", re.IGNORECASE)
# A copy can carry the name of the node beside it.
_COPY_LAYER = re.compile("reformat|noop|shuffle|cast", re.IGNORECASE)
# A layer that TensorRT's compiler generated can convert its inputs itself.
_GENERATED_LAYER = re.compile("kgen|myelin|fusion|foreign", re.IGNORECASE)


def audit_layers(graph: ir.Graph, plan: Plan, layers: Sequence[EngineLayer]) -> EngineAudit:
    """Checks each pinned node that the layers show, and lists the others as unconfirmed.

    `graph` is the float graph that `plan` was made for.
    """
    pins = _pins_to_audit(graph, plan)
    has_fp16_pconvs = any(origin_of(node).pconvs and pin is Precision.FP16 for node, pin in pins.items())
    if has_fp16_pconvs and not layers:
        raise DeploykitError(
            "The engine does not record its layers' precisions, so its PConvs cannot be shown to be FP16.",
            "Build it with --profilingVerbosity=detailed.",
        )
    layers_by_node = defaultdict(list)
    for layer in layers:
        for name in layer.nodes:
            layers_by_node[name].append(layer)
    shown = {node: _precisions_shown(node, pin, layers_by_node[name_of(node)]) for node, pin in pins.items()}

    checks = []
    for precision in (Precision.FP16, Precision.FP32):
        compared = [node for node, pin in pins.items() if pin is precision and shown[node]]
        wrong = [node for node in compared if shown[node] != {precision}]
        if compared:
            checks.append(_check(precision, wrong, len(compared)))

    unconfirmed = [node for node in pins if not shown[node]]
    notes = [_unconfirmed_note(unconfirmed)] if unconfirmed else []
    int8_convs = [
        node for node in graph if node.op_type == "Conv" and plan.layer(name_of(node)).precision is Precision.INT8
    ]
    if in_float := [conv for conv in int8_convs if _runs_in_float(conv, layers_by_node[name_of(conv)])]:
        # The Q/DQ around such a layer still round its values, so only speed is lost.
        notes.append(f"TensorRT found no faster INT8 kernel, and runs in float: {listing(_modules_of(in_float), 4)}.")
    return EngineAudit(
        layers=tuple(layers),
        checks=tuple(checks),
        unconfirmed=tuple(map(name_of, unconfirmed)),
        notes=tuple(notes),
        fusion=_fusion_in(layers) if int8_convs and layers else None,
    )


def _runs_in_float(conv: ir.Node, layers: Sequence[EngineLayer]) -> bool:
    shown = _precisions_shown(conv, Precision.INT8, layers)
    return bool(shown) and Precision.INT8 not in shown


def _fusion_in(layers: Sequence[EngineLayer]) -> Int8Fusion:
    convs = [layer for layer in layers if _MATRIX_LAYER.search(layer.kind) and layer.precision is Precision.INT8]
    return Int8Fusion(
        convolutions=len(convs),
        in_and_out=sum(conv.output_precision is Precision.INT8 for conv in convs),
        reformats=sum(layer.is_reformat for layer in layers),
        is_measured=True,
    )


def _pins_to_audit(graph: ir.Graph, plan: Plan) -> dict[ir.Node, Precision]:
    """Returns the pinned nodes that do arithmetic at run time. A builder may fold the others away."""
    run_time_tensors = depending_on_input(graph)
    pins = {}
    for node in graph:
        planned = plan.layer(name_of(node))
        if planned.pinned and node.outputs[0] in run_time_tensors and not has_trait(node, Trait.MOVES_DATA):
            pins[node] = planned.precision
    return pins


def _precisions_shown(node: ir.Node, pin: Precision, layers: Sequence[EngineLayer]) -> set[Precision]:
    """Returns the precisions that a node computes in, as far as the layers that carry its name show them."""
    return {layer.precision for layer in layers if layer.precision and _shows_precision(layer, node, pin)}


def _shows_precision(layer: EngineLayer, node: ir.Node, pin: Precision) -> bool:
    """Returns whether the type that the layer reads, which is all the inspector gives, is what the node computes in."""
    is_matrix_layer = _MATRIX_LAYER.search(layer.kind) is not None
    if has_trait(node, Trait.MULTIPLIES_MATRICES):
        return is_matrix_layer
    if is_matrix_layer or _COPY_LAYER.search(layer.kind):
        return False
    if _GENERATED_LAYER.search(layer.kind):
        return layer.precision is pin  # It can confirm a pin, but it cannot refute one.
    return True


def _modules_of(nodes: Iterable[ir.Node]) -> list[str]:
    return list(dict.fromkeys(map(label, nodes)))


def _unconfirmed_note(nodes: Sequence[ir.Node]) -> str:
    return (
        f"The inspector does not show the precision of {counted(len(nodes), 'pinned node')}, "
        f"which is therefore unconfirmed: {listing(_modules_of(nodes), 4)}."
    )


def _check(precision: Precision, wrong: Sequence[ir.Node], compared: int) -> Check:
    return Check(
        id=f"engine.{precision}_pins",
        subject="the engine",
        name=f"the number of layers that had to be {precision.name} and are not",
        value=len(wrong),
        limit=0,
        compared=compared,
        remedy=f"TensorRT chose another precision for {listing(_modules_of(wrong))}. "
        "Build with `deploykit build` or trtexec.sh, which pass the pins; if you did, export with --target tensorrt.",
    )
