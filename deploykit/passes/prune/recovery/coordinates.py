"""The coordinates in which distillation changes a layer's weights.

No BatchNorm is left in the graph to condition the training. So each layer is trained as if its input channels were
centred and whitened, and its outputs of unit size (Desjardins et al. 2015). One learning rate then suits every model.
"""

import math

import onnx_ir as ir
import torch
from torch import Tensor

from deploykit.passes.prune.layers import is_dense
from deploykit.passes.prune.recovery.network import Weights, as_rows

# These are set by judgement. Each keeps a direction in which the images hardly vary from getting huge steps.
_LEAST_VARIANCE = 0.01  # As a share of the layer's mean variance.
_DAMPING = 0.1
# A layer with fewer inputs than this, such as a depthwise one, gets the steps of one that has this many.
_FEWEST_INPUTS = 64
_BIAS_STEP = 0.25
_TINY = 1e-12


class LayerCoordinates:
    """`parameters` start at zero, where the layer has the weights that it was given."""

    def __init__(self, layer: ir.Node, start: Weights, inputs: Tensor, outputs: Tensor) -> None:
        self._start = start
        self._is_dense = is_dense(layer)
        output_channels, inputs_per_group, *taps = start.kernel.shape
        rows = as_rows(inputs)
        mean, spread = rows.mean(0), _spread(rows)
        if self._is_dense:
            self._mean = mean
            self._whitening = _inverse_root_of_covariance((rows - mean) / spread) / spread
        else:
            # Each output channel reads the few inputs of its own group, which are only standardized.
            outputs_per_group = output_channels * inputs_per_group // len(mean)
            self._mean = mean.reshape(-1, 1, inputs_per_group).repeat_interleave(outputs_per_group, 0)
            self._whitening = 1 / spread.reshape(-1, 1, inputs_per_group).repeat_interleave(outputs_per_group, 0)

        output_spread = _spread(as_rows(outputs))
        inputs_read = inputs_per_group * math.prod(taps)
        self._kernel_scale = output_spread[:, None, None] / math.sqrt(max(inputs_read, _FEWEST_INPUTS))
        self._bias_scale = output_spread * _BIAS_STEP
        self.parameters = Weights(
            kernel=inputs.new_zeros(output_channels, math.prod(taps), inputs_per_group, requires_grad=True),
            bias=inputs.new_zeros(output_channels, requires_grad=True),
        )

    def weights(self) -> Weights:
        scaled = self.parameters.kernel * self._kernel_scale
        change = scaled @ self._whitening if self._is_dense else scaled * self._whitening
        shift_of_mean = (change * self._mean).sum((1, 2))
        bias = self._start.bias + self._bias_scale * self.parameters.bias - shift_of_mean
        channels_last = self._start.kernel.movedim(1, -1)
        return Weights((change.reshape(channels_last.shape) + channels_last).movedim(-1, 1), bias)


def _spread(rows: Tensor) -> Tensor:
    variances = rows.var(0, correction=0)
    return (variances + _LEAST_VARIANCE * variances.mean() + _TINY).sqrt()


def _inverse_root_of_covariance(centred: Tensor) -> Tensor:
    """Returns the matrix of ZCA whitening. It is damped more where the rows are few for the channels."""
    rows, channels = centred.shape
    eigenvalues, vectors = torch.linalg.eigh((centred.T @ centred).double() / rows)
    damped = eigenvalues.clamp(min=0) + _DAMPING + channels / rows
    inverse_root: Tensor = (vectors * damped.rsqrt()) @ vectors.T
    return inverse_root.float()
