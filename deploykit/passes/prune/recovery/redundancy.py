"""Measures what would really be lost with some channels: the part of them that a regression on others cannot give."""

from typing import NamedTuple

import torch
from torch import Tensor

from deploykit.passes.prune.recovery.network import as_rows

# These are set by judgement.
_ROWS_PER_BATCH = 4096  # A larger batch is thinned to about this many positions.
# This share of each channel's variance is taken for noise. Several channels go in one round, and with no such ridge,
# each of two equal ones would count on the other.
_CHANNEL_RIDGE = 0.1
_CUT_RIDGE = 0.01
_TINY = 1e-12


class Moments:
    """The mean and the covariance of a tensor's channels, over a stream of batches."""

    def __init__(self) -> None:
        self._rows = 0
        self._origin: Tensor | None = None  # Sums are taken about the first mean, so that they lose no digits.
        self._sum: Tensor | float = 0.0
        self._products: Tensor | float = 0.0

    def add(self, *tensors: Tensor) -> None:
        """Adds one batch. The channels of several tensors are laid end to end."""
        all_rows = [as_rows(tensor) for tensor in tensors]
        step = len(all_rows[0]) // _ROWS_PER_BATCH
        if step % 2 == 0:
            step += 1  # An even step could pick the same few columns in every row of the image.
        rows = torch.cat([each[::step] for each in all_rows], 1)
        if self._origin is None:
            self._origin = rows.mean(0)
        rows = rows - self._origin
        self._rows += len(rows)
        self._sum = self._sum + rows.sum(0).double()
        self._products = self._products + (rows.T @ rows).double()

    def each_given_the_others(self) -> "Residual":
        """Returns the map from the channels to what is left of each, once it is regressed on all the others."""
        mean, covariance = self._result()
        precision = torch.linalg.inv(self._damped(covariance, _CHANNEL_RIDGE))
        return Residual(mean.float(), (precision / precision.diagonal()).float())

    def last_given_the_first(self, last: int) -> "Residual":
        """Returns the map from the channels to what is left of the `last` few, once they are regressed on the rest."""
        mean, covariance = self._result()
        weights = torch.linalg.solve(self._damped(covariance[:-last, :-last], _CUT_RIDGE), covariance[:-last, -last:])
        return Residual(mean.float(), torch.cat([-weights.float(), torch.eye(last, device=mean.device)]))

    def _result(self) -> tuple[Tensor, Tensor]:
        assert self._origin is not None and isinstance(self._sum, Tensor)
        shift = self._sum / self._rows
        return self._origin + shift, self._products / self._rows - shift.outer(shift)

    def _damped(self, covariance: Tensor, ridge: float) -> Tensor:
        """Adds a ridge, which is larger where the rows are few for the channels."""
        variances = covariance.diagonal().clamp(min=0)
        return covariance + ((ridge + len(covariance) / self._rows) * variances + _TINY).diag()


class Residual(NamedTuple):
    """A linear map of the channels at each position. A bias can stand in for their mean, so that is taken out."""

    mean: Tensor
    matrix: Tensor

    def __call__(self, *tensors: Tensor) -> Tensor:
        channels_last = torch.cat([tensor.movedim(1, -1) for tensor in tensors], -1)
        return ((channels_last - self.mean) @ self.matrix).movedim(-1, 1)
