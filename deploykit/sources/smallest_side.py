"""Finds how small a dynamic input may be. A TopK needs at least as many candidates as it keeps."""

import math
from dataclasses import replace

from deploykit.core.errors import DeploykitError
from deploykit.core.signature import SMALLEST_SIDE
from deploykit.data.probes import probe
from deploykit.onnxkit.session import Session
from deploykit.sources.signature_inference import LoadedModel


def with_smallest_side(loaded: LoadedModel) -> LoadedModel:
    """Records in the signature the least height and width at which a graph with a TopK runs."""
    signature, model = loaded.signature, loaded.source.traced_model
    spec = signature.inputs[0]
    side_axes = [axis for axis in spec.dynamic_axes if axis]
    if not signature.takes_images or not side_axes or not any(node.op_type == "TopK" for node in model.graph):
        return loaded
    session = Session(model)

    def runs_at(side: int) -> bool:
        small = spec.resized({0: 1} | {axis: min(side, spec.shape[axis]) for axis in side_axes})
        try:
            session(probe([small], signature.preprocessing, 0).feeds)
        except DeploykitError:
            return False
        return True

    step = math.lcm(signature.stride, SMALLEST_SIDE)
    side = next(filter(runs_at, range(step, max(spec.size), step)), max(spec.size))
    inputs = (spec.model_copy(update={"smallest_side": side}),)
    return replace(loaded, signature=signature.model_copy(update={"inputs": inputs}))
