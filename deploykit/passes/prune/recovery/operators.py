"""ONNX operators as PyTorch functions.

Each is called with its node and then its inputs. A constant that holds sizes or axes comes as a list, so that reading
it never waits for a GPU.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor
from torch.nn import functional

from deploykit.onnxkit.nodes import attribute, shape_of

Operator = Callable[..., Any]


def _plain(function: Callable[..., Tensor]) -> Operator:
    """Returns an operator that needs nothing from its node."""
    return lambda _, *inputs: function(*inputs)


def _last_axis_first(pads: Sequence[int]) -> list[int]:
    """Turns ONNX's pads, which are all the beginnings and then all the ends, into PyTorch's."""
    begins, ends = pads[: len(pads) // 2], pads[len(pads) // 2 :]
    return [pad for pair in zip(reversed(begins), reversed(ends), strict=True) for pad in pair]


def window_of(node: ir.Node, axes: int) -> tuple[list[int], list[int], list[int]]:
    """Returns the strides, the dilations and the pads of a convolution or a pool. The pads are in PyTorch's order."""
    strides = list(attribute(node, "strides", [1] * axes))
    dilations = list(attribute(node, "dilations", [1] * axes))
    return strides, dilations, _last_axis_first(attribute(node, "pads", [0] * 2 * axes))


def _padded(x: Tensor, pads: list[int], fill: float) -> tuple[Tensor, list[int]]:
    """Returns the input and the padding to give a windowed function, which can only pad both sides alike."""
    if pads[::2] == pads[1::2]:
        return x, pads[::-2]
    return functional.pad(x, pads, value=fill), [0] * (x.ndim - 2)


def _conv(node: ir.Node, x: Tensor, kernel: Tensor, bias: Tensor | None = None) -> Tensor:
    strides, dilations, pads = window_of(node, x.ndim - 2)
    x, padding = _padded(x, pads, 0)
    convolve: Callable[..., Tensor] = getattr(functional, f"conv{x.ndim - 2}d")
    return convolve(x, kernel, bias, strides, padding, dilations, attribute(node, "group", 1))


def _conv_transpose(node: ir.Node, x: Tensor, kernel: Tensor, bias: Tensor | None = None) -> Tensor:
    strides, dilations, pads = window_of(node, 2)
    extra = list(attribute(node, "output_padding", [0, 0]))
    whole = functional.conv_transpose2d(x, kernel, bias, strides, 0, extra, attribute(node, "group", 1), dilations)
    return functional.pad(whole, [-pad for pad in pads])


def _gemm(node: ir.Node, x: Tensor, kernel: Tensor, bias: Tensor | None = None) -> Tensor:
    left = x.T if attribute(node, "transA") else x
    right = kernel.T if attribute(node, "transB") else kernel
    product: Tensor = attribute(node, "alpha", 1) * (left @ right)
    return product if bias is None else torch.add(product, bias, alpha=attribute(node, "beta", 1))


def _max_pool(node: ir.Node, x: Tensor) -> Tensor:
    strides, dilations, pads = window_of(node, 2)
    x, padding = _padded(x, pads, -math.inf)
    taps = attribute(node, "kernel_shape")
    return functional.max_pool2d(x, taps, strides, padding, dilations, bool(attribute(node, "ceil_mode")))


def _average_pool(node: ir.Node, x: Tensor) -> Tensor:
    strides, _, pads = window_of(node, 2)
    x, padding = _padded(x, pads, 0)
    rounds_up, counts_padding = bool(attribute(node, "ceil_mode")), bool(attribute(node, "count_include_pad"))
    return functional.avg_pool2d(x, attribute(node, "kernel_shape"), strides, padding, rounds_up, counts_padding)


def _resize(node: ir.Node, x: Tensor, *_: object) -> Tensor:
    shape = shape_of(node.outputs[0])
    mode = {"nearest": "nearest", "linear": "bilinear", "cubic": "bicubic"}[attribute(node, "mode", "nearest")]
    aligns_corners = attribute(node, "coordinate_transformation_mode") == "align_corners"
    resized = partial(functional.interpolate, mode=mode, align_corners=None if mode == "nearest" else aligns_corners)
    has_channels_last = shape[1] != x.shape[1]  # That is so for the Resize of --frame.
    return resized(x.movedim(-1, 1), shape[1:-1]).movedim(1, -1) if has_channels_last else resized(x, shape[2:])


def _grid_sample(node: ir.Node, x: Tensor, grid: Tensor) -> Tensor:
    mode = attribute(node, "mode", "linear")
    mode = {"linear": "bilinear", "cubic": "bicubic"}.get(mode, mode)
    aligns_corners = bool(attribute(node, "align_corners"))
    return functional.grid_sample(x, grid, mode, attribute(node, "padding_mode", "zeros"), aligns_corners)


def _pad(node: ir.Node, x: Tensor, pads: list[int], fill: float | None = None) -> Tensor:
    mode = attribute(node, "mode", "constant")
    if mode == "constant":
        return functional.pad(x, _last_axis_first(pads), value=fill)
    spatial_pads = _last_axis_first(pads)[: 2 * (x.ndim - 2)]
    return functional.pad(x, spatial_pads, {"edge": "replicate", "wrap": "circular"}.get(mode, mode))


def _slice(
    _: ir.Node, x: Tensor, starts: list[int], ends: list[int], axes: list[int] | None = None, steps: Any = None
) -> Tensor:
    for axis, start, end, step in zip(
        axes or range(len(starts)), starts, ends, steps or [1] * len(starts), strict=True
    ):
        kept = range(x.shape[axis])[start:end:step]
        ascending = kept if step > 0 else kept[::-1]
        x = x[(slice(None),) * (axis % x.ndim) + (slice(ascending.start, ascending.stop, ascending.step),)]
        x = x if step > 0 else x.flip(axis)
    return x


def _split(node: ir.Node, x: Tensor, *_: object) -> Sequence[Tensor]:
    axis = attribute(node, "axis", 0)
    return torch.split(x, [shape_of(piece)[axis] for piece in node.outputs], axis)


def _gather(node: ir.Node, x: Tensor, indices: Tensor) -> Tensor:
    return x[(slice(None),) * (attribute(node, "axis", 0) % x.ndim) + (indices.long(),)]


def _to_output_shape(node: ir.Node, x: Tensor, *_: object) -> Tensor:
    return x.reshape(shape_of(node.outputs[0]))


def _reduction(function: Callable[..., Tensor]) -> Operator:
    def reduce_axes(node: ir.Node, x: Tensor, axes: list[int] | None = None) -> Tensor:
        chosen = list(attribute(node, "axes", axes) or range(x.ndim))
        return function(x, dim=chosen, keepdim=bool(attribute(node, "keepdims", 1)))

    return reduce_axes


def _divide(_: ir.Node, x: Tensor, y: Tensor) -> Tensor:
    return torch.div(x, y, rounding_mode=None if x.is_floating_point() else "trunc")


def _hard_sigmoid(node: ir.Node, x: Tensor) -> Tensor:
    return torch.clamp(x * attribute(node, "alpha", 0.2) + attribute(node, "beta", 0.5), 0, 1)


def _batch_norm(node: ir.Node, x: Tensor, scale: Tensor, bias: Tensor, mean: Tensor, variance: Tensor) -> Tensor:
    return functional.batch_norm(x, mean, variance, scale, bias, eps=attribute(node, "epsilon", 1e-5))


def _instance_norm(node: ir.Node, x: Tensor, scale: Tensor, bias: Tensor) -> Tensor:
    return functional.instance_norm(x, weight=scale, bias=bias, eps=attribute(node, "epsilon", 1e-5))


def _layer_norm(node: ir.Node, x: Tensor, scale: Tensor, bias: Tensor | None = None) -> Tensor:
    normalized = functional.layer_norm(x, x.shape[attribute(node, "axis", -1) :], eps=attribute(node, "epsilon", 1e-5))
    return normalized * scale if bias is None else normalized * scale + bias


def _cast(node: ir.Node, x: Tensor) -> Tensor:
    return x.to(getattr(torch, ir.DataType(attribute(node, "to")).numpy().name))


def _top_k(node: ir.Node, x: Tensor, k: list[int]) -> Sequence[Tensor]:
    return x.topk(k[0], attribute(node, "axis", -1), bool(attribute(node, "largest", 1)))


ELEMENTWISE: dict[str, Operator] = {
    "Abs": _plain(torch.abs),
    "Add": _plain(torch.add),
    "And": _plain(torch.logical_and),
    "Cast": _cast,
    "Celu": lambda node, x: functional.celu(x, attribute(node, "alpha", 1.0)),
    "Clip": lambda _, x, lowest=None, highest=None: x.clamp(lowest, highest),
    "Cos": _plain(torch.cos),
    "Div": _divide,
    "Elu": lambda node, x: functional.elu(x, attribute(node, "alpha", 1.0)),
    "Equal": _plain(torch.eq),
    "Erf": _plain(torch.erf),
    "Exp": _plain(torch.exp),
    "Floor": _plain(torch.floor),
    "Gelu": lambda node, x: functional.gelu(x, approximate=attribute(node, "approximate", "none")),
    "Greater": _plain(torch.gt),
    "GreaterOrEqual": _plain(torch.ge),
    "HardSigmoid": _hard_sigmoid,
    "HardSwish": _plain(functional.hardswish),
    "Identity": lambda _, x: x,
    "LeakyRelu": lambda node, x: functional.leaky_relu(x, attribute(node, "alpha", 0.01)),
    "Less": _plain(torch.lt),
    "LessOrEqual": _plain(torch.le),
    "Log": _plain(torch.log),
    "Max": lambda _, *inputs: reduce(torch.maximum, inputs),
    "Min": lambda _, *inputs: reduce(torch.minimum, inputs),
    "Mish": _plain(functional.mish),
    "Mod": lambda node, x, y: torch.fmod(x, y) if attribute(node, "fmod") else torch.remainder(x, y),
    "Mul": _plain(torch.mul),
    "Neg": _plain(torch.neg),
    "Not": _plain(torch.logical_not),
    "Or": _plain(torch.logical_or),
    "Pow": _plain(torch.pow),
    "PRelu": lambda _, x, slopes: torch.where(x > 0, x, x * slopes),
    "Reciprocal": _plain(torch.reciprocal),
    "Relu": _plain(torch.relu),
    "Selu": _plain(functional.selu),
    "Sigmoid": _plain(torch.sigmoid),
    "Sin": _plain(torch.sin),
    "Softplus": _plain(functional.softplus),
    "Sqrt": _plain(torch.sqrt),
    "Sub": _plain(torch.sub),
    "Sum": lambda _, *inputs: reduce(torch.add, inputs),
    "Tanh": _plain(torch.tanh),
    "Where": _plain(torch.where),
}

# These treat each row of their first input on its own, however many rows it has.
ROW_BY_ROW: dict[str, Operator] = {
    "AveragePool": _average_pool,
    "BatchNormalization": _batch_norm,
    "Conv": _conv,
    "ConvTranspose": _conv_transpose,
    "GlobalAveragePool": lambda _, x: x.mean(list(range(2, x.ndim)), keepdim=True),
    "GlobalMaxPool": lambda _, x: x.amax(list(range(2, x.ndim)), keepdim=True),
    "InstanceNormalization": _instance_norm,
    "MaxPool": _max_pool,
    "Resize": _resize,
}

OPERATORS: dict[str, Operator] = {
    **ELEMENTWISE,
    **ROW_BY_ROW,
    "ArgMax": lambda node, x: x.argmax(attribute(node, "axis", 0), bool(attribute(node, "keepdims", 1))),
    "Concat": lambda node, *inputs: torch.cat(inputs, attribute(node, "axis")),
    "Einsum": lambda node, *inputs: torch.einsum(attribute(node, "equation"), *inputs),
    "Expand": lambda node, x, _: x.expand(shape_of(node.outputs[0])),
    "Flatten": _to_output_shape,
    "Gather": _gather,
    "GatherElements": lambda node, x, indices: x.gather(attribute(node, "axis", 0), indices.long()),
    "Gemm": _gemm,
    "GridSample": _grid_sample,
    "LayerNormalization": _layer_norm,
    "LogSoftmax": lambda node, x: x.log_softmax(attribute(node, "axis", -1)),
    "MatMul": _plain(torch.matmul),
    "Pad": _pad,
    "ReduceL2": _reduction(torch.linalg.vector_norm),
    "ReduceMax": _reduction(torch.amax),
    "ReduceMean": _reduction(torch.mean),
    "ReduceMin": _reduction(torch.amin),
    "ReduceSum": _reduction(torch.sum),
    "Reshape": _to_output_shape,
    "Slice": _slice,
    "Softmax": lambda node, x: x.softmax(attribute(node, "axis", -1)),
    "Split": _split,
    "Squeeze": _to_output_shape,
    "Tile": lambda _, x, repeats: x.repeat(repeats),
    "TopK": _top_k,
    "Transpose": lambda node, x: x.permute(list(attribute(node, "perm", range(x.ndim)[::-1]))),
    "Unsqueeze": _to_output_shape,
}


def takes_a_list(node: ir.Node, position: int) -> bool:
    """Returns whether the operator wants this input as plain numbers, and not as a tensor."""
    with_lists = node.op_type in ("Pad", "Slice", "Tile", "TopK") or node.op_type.startswith("Reduce")
    return with_lists and position > 0
