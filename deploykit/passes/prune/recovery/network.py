"""Runs an ONNX graph in PyTorch, so that it has gradients, and on more images at once than it was exported for.

A graph's batch size is built into its Reshapes. So several *copies* of each tensor are stacked along its first axis.
A node that treats rows alike, such as a convolution, runs on the stack as it is, and any other runs under `torch.vmap`.
"""

from collections.abc import Callable, Collection, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

import onnx_ir as ir
import torch
from torch import Tensor
from torch.nn import functional

from deploykit.core.errors import DeploykitError, listing
from deploykit.core.record import Tensors
from deploykit.onnxkit.activations import Activation, activation_after
from deploykit.onnxkit.nodes import attribute, depending_on_input, name_of, operands, shape_of
from deploykit.onnxkit.provenance import label
from deploykit.onnxkit.session import Session
from deploykit.passes.prune.layers import is_layer
from deploykit.passes.prune.recovery.operators import ELEMENTWISE, OPERATORS, ROW_BY_ROW, takes_a_list

TorchTensors = dict[str, Tensor]
# It is called ahead of each node, with the node's inputs, and may replace any of them in the list.
Hook = Callable[[ir.Node, list[Any]], None]
Watcher = Callable[[str, Tensor], None]  # It is called with the name and the value of each tensor that is computed.

# An activation that is spelled with several nodes runs much faster as one of these.
_FUSED_ACTIVATIONS = (functional.silu, functional.gelu, functional.hardswish, functional.mish)


class Weights(NamedTuple):
    kernel: Tensor
    bias: Tensor


class _Step(NamedTuple):
    node: ir.Node
    outputs: list[ir.Value]
    function: Callable[..., Any]
    runs_on_the_stack: bool


class Network:
    """A graph as a differentiable function. `weights` holds those of each layer, by the name of its output."""

    def __init__(self, model: ir.Model, feeds: Tensors, device: torch.device) -> None:
        self._graph = model.graph
        self._output_names = {value.name for value in model.graph.outputs}
        self._varying = depending_on_input(model.graph)
        nodes = [node for node in model.graph if node.outputs[0] in self._varying]
        _require_known_operators(nodes)
        self._constants = _constant_inputs(model, nodes, feeds, device)
        self.layers = {name_of(node.outputs[0]): node for node in nodes if is_layer(node)}
        self.weights = {name: Weights(*self._constants[node][1:]) for name, node in self.layers.items()}
        self._steps = list(self._plan(nodes, device))
        self._last_reader = {value: step.node for step in self._steps for value in operands(step.node)}
        # The indices that TopK picks. A student is given its teacher's, so that their rows can be compared.
        self.choices = [name_of(node.outputs[1]) for node in nodes if node.op_type == "TopK"]

    def __call__(
        self,
        feeds: TorchTensors,
        *,
        taps: Collection[str] = (),
        weights: Mapping[str, Weights] | None = None,
        choices: TorchTensors | None = None,
        hook: Hook | None = None,
        watch: Watcher | None = None,
    ) -> TorchTensors:
        """Returns the graph's outputs, and the inner tensors in `taps`."""
        results: TorchTensors = {}

        def collect(name: str, tensor: Tensor) -> None:
            if name in taps or name in self._output_names:
                results[name] = tensor
            if watch:
                watch(name, tensor)

        for node, inputs in self.walk(feeds, collect, weights, choices):
            if hook:
                hook(node, inputs)
        return results

    def walk(
        self,
        feeds: TorchTensors,
        watch: Watcher | None = None,
        weights: Mapping[str, Weights] | None = None,
        choices: TorchTensors | None = None,
    ) -> Iterator[tuple[ir.Node, list[Any]]]:
        """Runs the graph, and pauses ahead of each node to yield it with its inputs, which the caller may replace."""
        weights = weights or self.weights
        copies = self.copies_in(feeds)
        values = {value: feeds[name_of(value)] for value in self._graph.inputs}
        for step in self._steps:
            node = step.node
            inputs = self._inputs(node, values)
            if node.outputs[0].name in weights:
                inputs[1:] = weights[name_of(node.outputs[0])]
            yield node, inputs
            if choices and node.op_type == "TopK":
                indices = choices[name_of(node.outputs[1])]
                results = [inputs[0].gather(attribute(node, "axis", -1), indices), indices]
            else:
                results = self._run(step, inputs, copies)
            for value, result in zip(step.outputs, results, strict=False):
                values[value] = result
                if watch:
                    watch(name_of(value), result)
            for value in operands(node):
                if self._last_reader[value] is node:
                    values.pop(value, None)

    def copies_in(self, feeds: TorchTensors) -> int:
        first_input = self._graph.inputs[0]
        return len(feeds[name_of(first_input)]) // shape_of(first_input)[0]

    def store_weights(self) -> None:
        """Writes `weights` into the graph."""
        for name, layer in self.layers.items():
            for value, weights in zip(operands(layer)[1:], self.weights[name], strict=True):
                value.const_value = ir.Tensor(weights.detach().cpu().contiguous().numpy(), name=value.name)

    def _inputs(self, node: ir.Node, values: Mapping[ir.Value, Tensor]) -> list[Any]:
        pairs = zip(node.inputs, self._constants[node], strict=True)
        return [constant if value is None else values.get(value, constant) for value, constant in pairs]

    def _run(self, step: _Step, inputs: list[Any], copies: int) -> list[Tensor]:
        if step.runs_on_the_stack:
            return _as_list(step.function(*inputs))
        positions = [position for position, value in enumerate(step.node.inputs) if value in self._varying]

        def on_one_copy(*tensors: Tensor) -> list[Tensor]:
            own = dict(zip(positions, tensors, strict=True))
            return _as_list(step.function(*(own.get(position, each) for position, each in enumerate(inputs))))

        varying = [value for value in operands(step.node) if value in self._varying]
        unstacked = [inputs[at].reshape(copies, *shape_of(value)) for at, value in zip(positions, varying, strict=True)]
        return [result.reshape(-1, *result.shape[2:]) for result in torch.vmap(on_one_copy)(*unstacked)]

    def _plan(self, nodes: list[ir.Node], device: torch.device) -> Iterator[_Step]:
        fused: set[ir.Node] = set()
        for node in nodes:
            if node in fused:
                continue
            source = next(value for value in operands(node) if value in self._varying)
            activation = activation_after(source)
            function = self._fused_form(activation, device) if activation else None
            if activation and function:
                fused.update(activation.nodes)
                position = node.inputs.index(source)
                yield _Step(node, [activation.output], partial(_on_input, function, position), True)
            else:
                operator = partial(OPERATORS[node.op_type], node)
                yield _Step(node, list(node.outputs), operator, self._runs_on_the_stack(node))

    def _fused_form(self, activation: Activation, device: torch.device) -> Callable[[Tensor], Tensor] | None:
        """Returns the one PyTorch function that gives the same values as the activation's nodes, if there is one."""
        x = torch.linspace(-20, 20, 401, device=device)
        values = {activation.input: x}
        for node in activation.nodes:
            values[node.outputs[0]] = OPERATORS[node.op_type](node, *self._inputs(node, values))
        y = values[activation.output].flatten()
        return next((each for each in _FUSED_ACTIVATIONS if torch.allclose(each(x), y, rtol=0, atol=1e-5)), None)

    def _runs_on_the_stack(self, node: ir.Node) -> bool:
        shape = shape_of(node.outputs[0])
        varying = [value for value in operands(node) if value in self._varying]
        if node.op_type in ROW_BY_ROW or is_layer(node):
            return varying == operands(node)[:1]
        if node.op_type in ("Concat", "Split"):
            has_constant_part = node.op_type == "Concat" and varying != operands(node)
            return bool(attribute(node, "axis", 0) % len(shape)) and not has_constant_part
        if node.op_type not in ELEMENTWISE or not shape:
            return False
        constants = [shape_of(value) for value in operands(node) if value not in self._varying]
        have_same_rows = all(len(shape_of(each)) == len(shape) and shape_of(each)[0] == shape[0] for each in varying)
        return have_same_rows and all(len(each) < len(shape) or each[0] == 1 for each in constants)


def _on_input(function: Callable[[Tensor], Tensor], position: int, *inputs: Tensor) -> Tensor:
    return function(inputs[position])


def _as_list(results: Any) -> list[Tensor]:
    return [results] if isinstance(results, Tensor) else list(results)


def _require_known_operators(nodes: list[ir.Node]) -> None:
    unknown = [f"{node.op_type} in {label(node)}" for node in nodes if node.domain or node.op_type not in OPERATORS]
    if unknown:
        raise DeploykitError(
            f"--speedup retrains the graph, and cannot take gradients through {listing(unknown, 4)}.",
            "If that is postprocessing, such as NMS, export the model without it. Otherwise drop --speedup.",
        )


def _constant_inputs(
    model: ir.Model, nodes: list[ir.Node], feeds: Tensors, device: torch.device
) -> dict[ir.Node, list[Any]]:
    """Returns each node's inputs, with None for those that vary. What is computed from shapes alone is constant."""
    varying = depending_on_input(model.graph)
    fixed = {value for node in nodes for value in operands(node) if value not in varying}
    computed = [name_of(value) for value in fixed if value.const_value is None]
    arrays = Session(model, computed, optimize=False)(feeds) if computed else {}

    def converted(node: ir.Node, position: int) -> Any:
        value = node.inputs[position]
        if value is None or value in varying:
            return None
        array = arrays[name_of(value)] if value.const_value is None else value.const_value.numpy()
        return array.tolist() if takes_a_list(node, position) else torch.tensor(array, device=device)

    return {node: [converted(node, position) for position in range(len(node.inputs))] for node in nodes}


def as_rows(tensor: Tensor) -> Tensor:
    """Returns a matrix with a row for each position in each image, and a column for each channel."""
    return tensor.movedim(1, -1).reshape(-1, tensor.shape[1])
