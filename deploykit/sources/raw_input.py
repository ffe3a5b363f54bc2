"""Implements `--raw-input`: the graph takes frames of BGR bytes, and normalizes them itself."""

from dataclasses import replace

import numpy as np
import onnx_ir as ir
from onnx_ir.tape import Tape

from deploykit.core.errors import DeploykitError
from deploykit.core.record import Tensors
from deploykit.core.runtime import Runner
from deploykit.core.signature import Preprocessing, Signature, TensorSpec
from deploykit.data.preprocess import to_input
from deploykit.onnxkit.nodes import new_constant
from deploykit.onnxkit.taping import append_as_module
from deploykit.sources.signature_inference import LoadedModel
from deploykit.sources.source import with_edited_graph

_NCHW_TO_NHWC = (0, 2, 3, 1)
NHWC_TO_NCHW = (0, 3, 1, 2)
_GREY_FROM_BGR = (0.114, 0.587, 0.299)  # These are the weights of ITU-R BT.601, which OpenCV uses.


def with_raw_input(loaded: LoadedModel) -> LoadedModel:
    """Returns the model with an NHWC input of bytes. Only the resizing is left to the host."""
    signature = loaded.signature
    spec = signature.inputs[0]
    preprocessing = known_preprocessing(signature, "--raw-input")
    model = loaded.source.traced_model.clone()
    _prepend_normalization(model.graph, spec, preprocessing)
    reference = _reference_on_frames(loaded.source.reference, spec, preprocessing)
    source = with_edited_graph(loaded.source, model, reference)

    frames_spec = TensorSpec(
        name=spec.name,
        shape=tuple(spec.shape[axis] for axis in _NCHW_TO_NHWC),
        dtype="uint8",
        dynamic_axes=tuple(_NCHW_TO_NHWC.index(axis) for axis in spec.dynamic_axes),
    )
    on_host = Preprocessing(
        resize=preprocessing.resize,
        crop_fraction=preprocessing.crop_fraction,
        interpolation=preprocessing.interpolation,
        bgr=True,
    )
    changes = {"inputs": (frames_spec,), "preprocessing": on_host, "within_graph": preprocessing}
    shape = "x".join(map(str, frames_spec.shape))
    return replace(
        loaded,
        source=replace(source, inputs=(frames_spec,)),
        signature=signature.model_copy(update=changes),
        input_notes=(*loaded.input_notes, f"The graph takes bytes, as {shape} in BGR."),
    )


def known_preprocessing(signature: Signature, flag: str) -> Preprocessing:
    if signature.preprocessing is None:
        raise DeploykitError(
            f"{flag} puts the preprocessing into the graph, and nothing says what it is.",
            "Use it on a model that reads images, and give --mean and --std.",
        )
    return signature.preprocessing


def _prepend_normalization(graph: ir.Graph, spec: TensorSpec, preprocessing: Preprocessing) -> None:
    old_shape = graph.inputs[0].shape
    assert old_shape is not None
    frames = ir.val(spec.name, ir.DataType.UINT8, ir.Shape([old_shape[axis] for axis in _NCHW_TO_NHWC]))
    tape = Tape()
    pixels = tape.op("Cast", [frames], {"to": int(ir.DataType.FLOAT)})
    pixels = tape.op("Transpose", [pixels], {"perm": NHWC_TO_NCHW})
    take_frames(
        graph, frames, tape, record_normalization(tape, pixels, spec.channels, spec, preprocessing), "raw_input"
    )


def record_normalization(
    tape: Tape, pixels: ir.Value, channels: int, spec: TensorSpec, preprocessing: Preprocessing
) -> ir.Value:
    """Records the nodes that make the input `spec` from planes of so many channels, in BGR and from 0 to 255."""
    # This matrix has a row for each of the model's channels, and a column for each of the frame's.
    identity = np.eye(channels, dtype=np.float32)
    permutation = identity if preprocessing.bgr else identity[::-1]
    mixing = permutation if spec.channels == channels else np.array([_GREY_FROM_BGR], np.float32)
    # The mean and the std apply to pixels from 0 to 1, and the graph gets bytes.
    mean = 255 * np.broadcast_to(preprocessing.mean, channels).astype(np.float32)
    std = 255 * np.broadcast_to(preprocessing.std, spec.channels).astype(np.float32)
    if mean.any():
        mean_in_bgr = mean @ permutation
        pixels = tape.op("Sub", [pixels, new_constant(mean_in_bgr[:, None, None])])
    # As a 1x1 convolution with no bias, the channel swap and the division merge into the first layer.
    kernel = (mixing / std[:, None])[..., None, None]
    return tape.op("Conv", [pixels, new_constant(kernel)])


def take_frames(graph: ir.Graph, frames: ir.Value, tape: Tape, normalized: ir.Value, module: str) -> None:
    """Replaces the graph's input with `frames`, from which the tape's nodes compute the old input as `normalized`."""
    old_input = graph.inputs[0]
    graph.inputs[0] = frames
    append_as_module(graph, tape, module)
    old_input.replace_all_uses_with(normalized)


def _reference_on_frames(reference: Runner, spec: TensorSpec, preprocessing: Preprocessing) -> Runner:
    """Returns a reference that normalizes its frames with the host's own code, and then runs the model."""
    uncropped = preprocessing.model_copy(update={"crop_fraction": 1})  # The frames have been cropped already.

    def run(feeds: Tensors) -> Tensors:
        frames = feeds[spec.name]
        batch, height, width, _ = frames.shape
        same_size = spec.model_copy(update={"shape": (batch, spec.channels, height, width)})
        in_colour = np.ascontiguousarray(np.broadcast_to(frames, (batch, height, width, 3)))
        normalized, _ = to_input(list(in_colour), same_size, uncropped)
        return reference({spec.name: normalized})

    return run
