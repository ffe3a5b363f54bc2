"""Writing a few nodes by hand, as an expression."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from deploykit.core.record import Array
from deploykit.onnxkit.nodes import add_constant


@dataclass(frozen=True)
class Chain:
    """Appends nodes, named as if they came from a module called `module`. Arrays become constants."""

    graph: ir.Graph
    module: str

    def __call__(self, op_type: str, *inputs: ir.Value | Array, **attributes: Any) -> ir.Value:
        return self._node(op_type, inputs, attributes, 1).outputs[0]

    def slice(self, value: ir.Value, start: int, stop: int, axis: int) -> ir.Value:
        return self("Slice", value, *(np.array([bound]) for bound in (start, stop, axis)))

    def top(self, value: ir.Value, count: int) -> list[ir.Value]:
        """The largest values along the last axis, and their positions."""
        return list(self._node("TopK", (value, np.array([count])), {}, 2).outputs)

    def _node(
        self, op_type: str, inputs: tuple[ir.Value | Array, ...], attributes: dict[str, Any], outputs: int
    ) -> ir.Node:
        name = f"/{self.module}/{op_type}_{len(self.graph)}"
        values = [
            each if isinstance(each, ir.Value) else add_constant(self.graph, each, f"{name}/c") for each in inputs
        ]
        made = [ir.Value(name=f"{name}/{index}") for index in range(outputs)]
        self.graph.append(node := ir.node(op_type, values, attributes, outputs=made, name=name))
        return node
