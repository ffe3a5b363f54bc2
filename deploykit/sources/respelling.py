"""Traces the operations that PyTorch's exporter refuses, or gets wrong, as others that are exactly equal."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode


class Respelling(TorchFunctionMode):
    def __init__(self, *, fixed_size: bool) -> None:
        super().__init__()
        self._fixed_size = fixed_size

    def __torch_function__(
        self,
        function: Callable[..., Any],
        types: Any,
        arguments: Sequence[Any] = (),
        keywords: Mapping[str, Any] | None = None,
    ) -> Any:
        keywords = keywords or {}
        if function is functional.adaptive_avg_pool2d:
            return self._adaptive_average(*arguments, **keywords)
        if function is functional.adaptive_max_pool2d and not keywords.get("return_indices"):
            return _adaptive_maximum(*arguments[:2])
        if function is Tensor.__setitem__ and isinstance(arguments[2], Tensor) and _only_slices(arguments[1]):
            target, key, value = arguments  # Left to broadcast by itself, it is traced for one input shape alone.
            return function(target, key, value if value.shape == target[key].shape else value.expand_as(target[key]))
        return function(*arguments, **keywords)

    def _adaptive_average(self, x: Tensor, output_size: Any) -> Tensor:
        wanted = _pair(x, output_size)
        if [int(side) for side in wanted] == [1, 1]:
            return functional.adaptive_avg_pool2d(x, 1)
        steps = [divmod(int(size), int(side)) for size, side in zip(x.shape[-2:], wanted, strict=True)]
        if self._fixed_size and not any(rest for _, rest in steps):
            return functional.avg_pool2d(x, [step for step, _ in steps])
        rows, columns = (_membership(size, side).to(x) for size, side in zip(x.shape[-2:], wanted, strict=True))
        return (rows / rows.sum(1, keepdim=True)) @ x @ (columns / columns.sum(1, keepdim=True)).T


def _only_slices(key: object) -> bool:
    return all(isinstance(part, slice) or part is ... for part in (key if isinstance(key, tuple) else (key,)))


def _pair(x: Tensor, output_size: Any) -> list[Any]:
    sides = output_size if isinstance(output_size, Sequence) else (output_size, output_size)
    return [size if side is None else side for size, side in zip(x.shape[-2:], sides, strict=True)]


def _membership(size: int, windows: int) -> Tensor:
    """Which positions lie in which window. Where the size does not divide, windows overlap and differ in length."""
    window, position = torch.arange(windows)[:, None], torch.arange(size)
    return ((position + 1) * windows > window * size) & (position * windows < (window + 1) * size)


def _adaptive_maximum(x: Tensor, output_size: Any) -> Tensor:
    for axis, count in zip((-2, -1), map(int, _pair(x, output_size)), strict=True):
        size = int(x.shape[axis])
        edges = [(index * size // count, -(-(index + 1) * size // count)) for index in range(count)]
        windows = [x] if count == 1 else [x.narrow(axis, start, stop - start) for start, stop in edges]
        x = torch.cat([window.amax(axis, keepdim=True) for window in windows], axis)
    return x
