"""Sums the time of a runtime's layers by the PyTorch modules that they came from."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence, Set

import onnx_ir as ir

from deploykit.core.runtime import LayerTime
from deploykit.onnxkit.int8_paths import layers_behind
from deploykit.onnxkit.nodes import name_of
from deploykit.onnxkit.operators import Trait, has_trait
from deploykit.onnxkit.provenance import label
from deploykit.results import ModuleTime

_REFORMATS = "(reformats)"
_UNKNOWN = "(other)"


def times_by_module(graph: ir.Graph, layers: Iterable[LayerTime]) -> tuple[ModuleTime, ...]:
    """Returns the time of each module, the slowest first.

    `graph` is the float graph, in which each node records the module that it came from.
    """
    nodes = {name_of(value): node for node in graph for value in node.outputs} | {name_of(node): node for node in graph}
    named = [(layer, [node for name in layer.names if (node := _node_named_in(name, nodes))]) for layer in layers]
    all_named = {node for _, own in named for node in own}
    milliseconds = defaultdict(list)
    for layer, own in named:
        milliseconds[_REFORMATS if layer.is_reformat else _module_of(own, all_named)].append(layer.milliseconds)
    times = (ModuleTime(module=module, milliseconds=sum(own), layers=len(own)) for module, own in milliseconds.items())
    return tuple(sorted(times, key=lambda time: -time.milliseconds))


def _module_of(named: Sequence[ir.Node], all_named: Set[ir.Node]) -> str:
    """A layer that fuses several nodes counts for the one that multiplies matrices, which does nearly all the work.

    ONNX Runtime names such a layer after its last node. So a convolution that no layer names has been fused too.
    """
    unnamed = [conv for node in named for conv in layers_behind(node.outputs[0]) - all_named]
    fused = [*named, *sorted(unnamed, key=name_of)]
    return label(max(fused, key=lambda node: has_trait(node, Trait.MULTIPLIES_MATRICES))) if fused else _UNKNOWN


def _node_named_in(name: str, nodes: Mapping[str, ir.Node]) -> ir.Node | None:
    """Returns the node with the longest name that starts this one. A runtime adds suffixes to what it rewrites."""
    prefixes = (name[:length] for length in range(len(name), 0, -1))
    return next((nodes[prefix] for prefix in prefixes if prefix in nodes), None)
