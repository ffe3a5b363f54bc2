"""The pieces from which each task builds the errors that distillation minimizes.

They work on PyTorch's tensors through their methods alone, so that a board never imports PyTorch with the tasks.
"""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, TypeAlias

from deploykit.core.signature import Part

if TYPE_CHECKING:
    from torch import Tensor

TorchOutputs: TypeAlias = "Mapping[str, Tensor]"
_SMALLEST_PROBABILITY = 1e-6  # The slopes of a root and of a logarithm are infinite at 0, so this is kept from it.
_TEMPERATURE = 2  # Softer probabilities teach a student about more classes of each image (Hinton et al. 2015).


def part_of(outputs: TorchOutputs, part: Part) -> "Tensor":
    untyped: Any = outputs  # A part only slices, which tensors and arrays do alike.
    return part.of(untyped)  # type: ignore[return-value]


def relative_errors(wanted: "Tensor", got: "Tensor") -> "Tensor":
    """Returns errors whose squares add up to the relative squared error."""
    return (got - wanted) / (wanted.square().sum().sqrt() + _SMALLEST_PROBABILITY)


def probability_errors(wanted: "Tensor", got: "Tensor") -> "Tensor":
    """Returns errors whose squares are, when small, twice the KL divergence between each pair of probabilities.

    The arcsine of the root is the variance-stabilizing transform of a Bernoulli variable.
    """
    return 2 * (_inside(got).sqrt().asin() - _inside(wanted).sqrt().asin())


def log_of(probabilities: "Tensor") -> "Tensor":
    return _inside(probabilities).log()


def _inside(probabilities: "Tensor") -> "Tensor":
    """Moves probabilities away from 0 and 1. Unlike clipping, that leaves them a gradient."""
    return probabilities * (1 - 2 * _SMALLEST_PROBABILITY) + _SMALLEST_PROBABILITY


def softmax_errors(wanted: "Tensor", got: "Tensor", *, ignores_shift: bool = True) -> "Tensor":
    """Returns the second-order form of the KL divergence between softened probabilities, from logits along axis 1.

    A softmax ignores a shift of all its logits, but sigmoids do not.
    """
    weights = (wanted / _TEMPERATURE).softmax(1)
    changes = got - wanted
    common_shift = (weights * changes).sum(1, keepdim=True) if ignores_shift else 0
    return weights.sqrt() * (changes - common_shift)
