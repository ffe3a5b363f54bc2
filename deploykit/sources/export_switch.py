"""YOLO heads have an `export` switch, which makes them return their predictions without the tensors for the loss.

The reference never uses it, since that branch is code which no training or validation has run. It only tells which of
the model's own tensors are the outputs, and it is traced only where it gives those very tensors.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import nn

from deploykit.core.errors import DeploykitError
from deploykit.sources.running import forward

_DIFFERS = "The model's `export` branch computes something else than it does in eval mode, so that branch is not used."


class Outputs(NamedTuple):
    kept: Sequence[int]  # Positions among the tensors that the untouched model returns.
    by_switch: bool = False  # Whether the export branch returns just these.
    notes: tuple[str, ...] = ()


def _heads(model: nn.Module) -> list[nn.Module]:
    return [module for module in model.modules() if isinstance(getattr(module, "export", None), bool)]


@contextmanager
def switched(model: nn.Module, *, export: bool, dynamic: bool) -> Iterator[None]:
    """Sets each head's switches, and afterwards restores them and whatever the head has cached meanwhile."""
    earlier = {head: dict(vars(head)) for head in _heads(model)}
    for head in earlier:
        if export:
            vars(head).update(export=True, format="onnx")
        if dynamic:  # Or it would trace its cached anchors, which fit one size.
            vars(head).update(dynamic=True)
    try:
        yield
    finally:
        for head, attributes in earlier.items():
            vars(head).clear()
            vars(head).update(attributes)


def find_outputs(model: nn.Module, examples: Sequence[torch.Tensor], returned: Sequence[torch.Tensor]) -> Outputs:
    """`returned` holds the tensors that the untouched model gives for `examples`."""
    everything = range(len(returned))
    if not _heads(model):
        return Outputs(everything)
    try:
        with switched(model, export=True, dynamic=False):
            exported = forward(model, examples)
    except DeploykitError:
        return Outputs(everything, notes=(_DIFFERS,))
    kept: list[int] = []
    equal = []
    for tensor in exported:
        alike = [index for index in everything if index not in kept and returned[index].shape == tensor.shape]
        if not alike:
            return Outputs(everything, notes=(_DIFFERS,))
        same = [index for index in alike if _are_equal(returned[index], tensor)]
        kept.append((same or alike)[0])
        equal.append(bool(same))
    return Outputs(kept, by_switch=True) if all(equal) else Outputs(kept, notes=(_DIFFERS,))


def _are_equal(a: torch.Tensor, b: torch.Tensor) -> bool:
    """This only chooses the branch to trace. The gate then holds that trace to the untouched model."""
    return torch.allclose(a.double(), b.double(), rtol=1e-5, atol=1e-5)
