"""Turns logits into probabilities, and tells the two apart."""

import numpy as np

from deploykit.core.record import Array

_SOFTMAX_TOLERANCE = 1e-3  # Set by judgement. The outputs of a softmax add up to 1 this closely, even after rounding.


def sigmoid(logits: Array) -> Array:
    return np.asarray(np.exp(-np.logaddexp(0, -logits)))  # This form cannot overflow.


def softmax(logits: Array, axis: int) -> Array:
    powers = np.exp(logits - logits.max(axis, keepdims=True))
    return np.asarray(powers / powers.sum(axis, keepdims=True))


def are_probabilities(values: Array) -> bool:
    return bool(values.size and values.min() >= 0 and values.max() <= 1)


def come_from_softmax(values: Array, axis: int) -> bool:
    return bool(values.min() >= 0 and np.allclose(values.sum(axis), 1, atol=_SOFTMAX_TOLERANCE))
