"""Implements `--frame`: the graph takes a camera's frames as they are, and resizes, pads and normalizes them itself."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import reduce
from typing import NamedTuple

import numpy as np
import onnx_ir as ir
from onnx_ir.tape import Tape

from deploykit.core.choices import Interpolation, Resize, ResizeForm
from deploykit.core.errors import DeploykitError
from deploykit.core.record import Array, Tensors
from deploykit.core.runtime import Runner
from deploykit.core.signature import FrameResize, Preprocessing, TensorSpec
from deploykit.data.preprocess import LETTERBOX_GREY, placement_of, to_input
from deploykit.onnxkit.nodes import new_constant
from deploykit.onnxkit.taping import integers
from deploykit.sources.raw_input import NHWC_TO_NCHW, known_preprocessing, record_normalization, take_frames
from deploykit.sources.signature_inference import LoadedModel
from deploykit.sources.source import require_input_size, with_edited_graph

_CHANNELS = 3


def with_frame(loaded: LoadedModel, size: tuple[int, int], form: ResizeForm) -> LoadedModel:
    """Returns the model with an input of BGR frames of this height and width."""
    signature = loaded.signature
    spec = signature.inputs[0]
    preprocessing = known_preprocessing(signature, "--frame")
    _require_bilinear_resizing(preprocessing)
    if spec.takes_frames:
        raise DeploykitError("The model takes bytes already.", "Drop --frame, or export from the checkpoint.")
    frames_spec = TensorSpec(
        name=spec.name, shape=(spec.shape[0], *size, _CHANNELS), dtype="uint8", dynamic_axes=spec.dynamic_axes
    )
    require_input_size([frames_spec])
    resize = FrameResize(size=spec.size, **placement_of(size, spec.size, preprocessing)._asdict())

    model = loaded.source.traced_model.clone()
    tape = Tape()
    shape = ir.Shape(["batch" if spec.dynamic_axes else spec.shape[0], *size, _CHANNELS])
    frames = ir.val(spec.name, ir.DataType.UINT8, shape)
    if form is ResizeForm.RESIZE:
        resized = _record_resize(tape, frames, size, resize)
    else:
        resized = _record_taps(tape, frames, size, resize, form)
    normalized = record_normalization(tape, _record_border(tape, resized, resize), _CHANNELS, spec, preprocessing)
    take_frames(model.graph, frames, tape, normalized, "frame")
    source = with_edited_graph(loaded.source, model, _reference_on_frames(loaded.source.reference, spec, preprocessing))

    # A dataset's images have other sizes than the camera's, so they are first fitted into frames.
    into_frames = Preprocessing(resize=preprocessing.resize, bgr=True)
    changes = {"inputs": (frames_spec,), "preprocessing": into_frames, "within_graph": preprocessing, "frame": resize}
    note = f"The graph takes BGR frames that are {size[1]} wide and {size[0]} high, and resizes them itself."
    if loaded.dataset:
        note += " Each of the dataset's images is first fitted into such a frame, which may lower both scores."
    return replace(
        loaded,
        source=replace(source, inputs=(frames_spec,)),
        signature=signature.model_copy(update=changes),
        recorded=loaded.recorded and loaded.recorded._replace(comparable=False),
        input_notes=(*loaded.input_notes, note),
    )


def _require_bilinear_resizing(preprocessing: Preprocessing) -> None:
    crops = preprocessing.resize in (Resize.CROP, Resize.SQUASH)
    if crops or preprocessing.interpolation is not Interpolation.OPENCV:
        raise DeploykitError(
            f"--frame neither crops nor antialiases, and the model's preprocessing is: {preprocessing}.",
            "Use --raw-input, which leaves the resizing on the CPU. Or give --resize stretch --interpolation opencv, "
            "and check the accuracy with --data.",
        )


def _record_resize(tape: Tape, frames: ir.Value, size: tuple[int, int], resize: FrameResize) -> ir.Value:
    """Records a bilinear Resize. The Cast comes first, since TensorRT has no other operator for bytes.

    With the Transpose last, TensorRT-RTX makes one kernel of all three, and never writes the whole frame as floats.
    """
    pixels = tape.op("Cast", [frames], {"to": int(ir.DataType.FLOAT)})
    if (resize.height, resize.width) != size:
        batch = tape.op("Shape", [pixels], {"end": 1})
        sizes = tape.op("Concat", [batch, integers(resize.height, resize.width, _CHANNELS)], {"axis": 0})
        pixels = tape.op("Resize", [pixels, None, None, sizes], {"mode": "linear"})
    return tape.op("Transpose", [pixels], {"perm": NHWC_TO_NCHW})


class _Tap(NamedTuple):
    """One of the two neighbours that bilinear resizing blends, for every position along an axis."""

    indices: Array
    weights: Array


def _taps(before: int, after: int) -> list[_Tap]:
    """Returns the taps that resize an axis. At an odd whole ratio, as from 1080 to 360, only one has any weight."""
    centres = np.clip((np.arange(after) + 0.5) * before / after - 0.5, 0, before - 1)
    lower = np.floor(centres).astype(np.int64)
    taps = [_Tap(lower, 1 - (centres - lower)), _Tap(np.minimum(lower + 1, before - 1), centres - lower)]
    return [tap for tap in taps if tap.weights.any()]


def _record_taps(
    tape: Tape, frames: ir.Value, size: tuple[int, int], resize: FrameResize, form: ResizeForm
) -> ir.Value:
    """Records the same resizing as a weighted sum of picked pixels, so that no other pixel ever becomes a float."""
    height, width = size
    record_columns = _record_columns_as_rows if form is ResizeForm.GATHER_ROWS else _record_columns
    column_taps = _taps(width, resize.width)
    terms = []
    for rows in _taps(height, resize.height):
        picked = tape.op("Gather", [frames, new_constant(rows.indices)], {"axis": 1})
        for columns, planes in zip(column_taps, record_columns(tape, picked, column_taps, width), strict=True):
            pixels = tape.op("Cast", [planes], {"to": int(ir.DataType.FLOAT)})
            terms.append((pixels, np.outer(rows.weights, columns.weights).astype(np.float32)))
    return _record_weighted_sum(tape, terms)


def _record_columns(tape: Tape, rows: ir.Value, taps: Sequence[_Tap], width: int) -> Iterator[ir.Value]:
    """Yields each tap's columns of these rows, with the channels first."""
    for tap in taps:
        picked = tape.op("Gather", [rows, new_constant(tap.indices)], {"axis": 2})
        yield tape.op("Transpose", [picked], {"perm": NHWC_TO_NCHW})


def _record_columns_as_rows(tape: Tape, rows: ir.Value, taps: Sequence[_Tap], width: int) -> Iterator[ir.Value]:
    """Yields the same, but first turns the columns into rows, so that each Gather copies long runs of bytes."""
    flat_rows = tape.op("Reshape", [rows, integers(0, 0, width * _CHANNELS)])
    by_column = tape.op("Transpose", [flat_rows], {"perm": [0, 2, 1]})
    for tap in taps:
        in_planes = tap.indices * _CHANNELS + np.arange(_CHANNELS)[:, None]
        planes = tape.op("Gather", [by_column, new_constant(in_planes)], {"axis": 1})
        yield tape.op("Transpose", [planes], {"perm": [0, 1, 3, 2]})


def _record_weighted_sum(tape: Tape, terms: Sequence[tuple[ir.Value, Array]]) -> ir.Value:
    def add(total: ir.Value, term: ir.Value) -> ir.Value:
        return tape.op("Add", [total, term])

    if len(terms) == 1:
        return terms[0][0]
    distinct = np.unique([weights for _, weights in terms])
    if len(distinct) == 1:  # This is so at an even whole ratio.
        return tape.op("Mul", [reduce(add, [pixels for pixels, _ in terms]), new_constant(distinct)])
    return reduce(add, [tape.op("Mul", [pixels, new_constant(weights)]) for pixels, weights in terms])


def _record_border(tape: Tape, pixels: ir.Value, resize: FrameResize) -> ir.Value:
    height, width = resize.size
    before = (0, 0, resize.top, resize.left)
    after = (0, 0, height - resize.height - resize.top, width - resize.width - resize.left)
    if not any((*before, *after)):
        return pixels
    return tape.op("Pad", [pixels, integers(*before, *after), new_constant(np.array(LETTERBOX_GREY, np.float32))])


def _reference_on_frames(reference: Runner, spec: TensorSpec, preprocessing: Preprocessing) -> Runner:
    """Returns a reference that prepares its frames with the code that prepares training images, and runs the model.

    It is given the pixels as floats. Like the graph, it then does not round the resized pixels to bytes.
    """

    def run(feeds: Tensors) -> Tensors:
        prepared, _ = to_input(list(feeds[spec.name].astype(np.float32)), spec, preprocessing)
        return reference({spec.name: prepared})

    return run
