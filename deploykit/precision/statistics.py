"""What the calibration images do to a graph's tensors. All of it is streamed, so memory does not grow with them."""

import math
from collections.abc import Iterable, Iterator

import cv2
import numpy as np
import onnx_ir as ir

from deploykit.core.record import Array, Tensors
from deploykit.data.batches import Batch
from deploykit.onnxkit.nodes import attribute, name_of, operands, shape_of
from deploykit.onnxkit.session import Session

_BINS = 4096
_WIDEST_BLOCK = 1152  # Inputs whose covariance is kept together. It bounds time and memory on the widest layers.
_PATCHES, _PATCHES_AT_ONCE = 8192, 1024


def watch(model: ir.Model, tensors: Iterable[str], batches: Iterable[Batch]) -> Iterator[Tensors]:
    fed = {value.name for value in model.graph.inputs}
    session = Session(model, (name for name in tensors if name not in fed))
    return (batch.feeds | session(batch.feeds) for batch in batches)


def peaks(model: ir.Model, batches: Iterable[Batch]) -> dict[str, float]:
    """The largest finite magnitude in every float tensor."""
    values = (*model.graph.inputs, *(value for node in model.graph for value in node.outputs))
    largest = {name_of(value): 0.0 for value in values if value.name and value.dtype == ir.DataType.FLOAT}
    for seen in watch(model, largest, batches):
        for name, peak in largest.items():
            tensor = seen[name]
            if not math.isfinite(new := max(tensor.max(initial=0), -tensor.min(initial=0))):
                new = np.abs(tensor).max(initial=0, where=np.isfinite(tensor))
            largest[name] = max(peak, float(new))
    return largest


def channel_peaks(model: ir.Model, tensors: Iterable[str], batches: Iterable[Batch]) -> Tensors:
    largest: Tensors = dict.fromkeys(tensors, np.zeros(1))
    for seen in watch(model, largest, batches):
        largest = {name: np.maximum(peak, np.abs(seen[name]).max((0, 2, 3))) for name, peak in largest.items()}
    return largest


class Histogram:
    def __init__(self, peak: float) -> None:
        self.peak = max(peak, 1e-12) * 1.001
        self._counts = np.zeros(_BINS)

    def add(self, tensor: Array) -> None:
        rows = tensor.reshape(-1, tensor.shape[-1] * tensor.shape[-2])
        self._counts += cv2.calcHist([rows], [0], None, [_BINS], [-self.peak, self.peak]).ravel()

    def errors(self, limits: Array, levels: int) -> tuple[Array, Array]:
        """For each clipping limit, the squared error from rounding and from clipping, relative to the signal."""
        used = np.flatnonzero(self._counts)
        sizes, counts = np.abs((used + 0.5) * 2 / _BINS - 1) * self.peak, self._counts[used]
        signal, steps = counts @ sizes**2, limits[:, None] / levels
        rounding = np.minimum(sizes**2, steps**2 / 12) @ counts
        return rounding / signal, np.square((sizes - limits[:, None]).clip(0)) @ counts / signal


class Moments:
    """The mean and covariance of the patches that a convolution reads, in blocks of its input channels."""

    def __init__(self, conv: ir.Node, batches: int) -> None:
        self._conv, self._rng = conv, np.random.default_rng(0)
        _, channels, *self._taps = shape_of(operands(conv)[1])
        area = math.prod(self._taps)
        width = next(n for n in range(max(_WIDEST_BLOCK // area, 1), 0, -1) if channels % n == 0)
        self._shape = (attribute(conv, "group", 1) * channels // width, width * area)
        self._each_batch = -(-_PATCHES // batches)
        self._pending: list[Array] = []
        self._sum, self._products = np.zeros(self._shape), np.zeros((*self._shape, self._shape[1]), np.float32)
        self._origin: Array | None = None
        self.count = 0

    def add(self, tensor: Array) -> None:
        conv, grid = self._conv, (len(tensor), *shape_of(self._conv.outputs[0])[2:])
        chosen = self._rng.choice(math.prod(grid), min(self._each_batch, math.prod(grid)), replace=False)
        image, *place = np.unravel_index(chosen, grid)
        geometry = [
            attribute(conv, *default) for default in (("strides", (1, 1)), ("dilations", (1, 1)), ("pads", (0, 0)))
        ]
        y, x = (
            at[:, None] * stride + np.arange(taps) * gap - pad
            for at, taps, stride, gap, pad in zip(place, self._taps, *geometry, strict=False)
        )
        y, x, (height, width) = y[:, :, None], x[:, None], tensor.shape[2:]
        patches = tensor[image[:, None, None], :, y % height, x % width]
        patches *= ((y >= 0) & (y < height) & (x >= 0) & (x < width))[..., None]
        self._pending.append(patches.transpose(0, 3, 1, 2).reshape(len(chosen), *self._shape))
        if sum(map(len, self._pending)) >= _PATCHES_AT_ONCE:
            self._absorb()

    def _absorb(self) -> None:
        if self._pending:
            patches, self._pending = np.concatenate(self._pending), []
            if self._origin is None:  # Sums about a point near the mean lose nothing in FP32.
                self._origin = patches.mean(0)
            blocks = np.ascontiguousarray((patches - self._origin).transpose(1, 2, 0))
            self._sum += blocks.sum(2)
            self._products += blocks @ blocks.swapaxes(1, 2)
            self.count += len(patches)

    def result(self) -> tuple[Array, Array]:
        self._absorb()
        offset = self._sum / self.count
        return self._origin + offset, self._products / self.count - offset[:, :, None] * offset[:, None]
