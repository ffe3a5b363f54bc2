"""Implements `--top-k`: the graph picks a detector's best candidates, and gives one row for each.

A row holds a box, a score, a class, and then any keypoints, mask coefficients or angle. The rows still need NMS.
"""

from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir
from onnx_ir.tape import Tape

from deploykit.core.errors import DeploykitError
from deploykit.core.record import Array, Tensors
from deploykit.core.runtime import Runner
from deploykit.core.signature import Signature, TensorSpec
from deploykit.onnxkit.nodes import new_constant
from deploykit.onnxkit.taping import append_as_module, integers, slice_along
from deploykit.sources.signature_inference import LoadedModel
from deploykit.sources.source import with_edited_graph
from deploykit.tasks.boxes import to_corners
from deploykit.tasks.layouts import parts_along
from deploykit.tasks.registry import task_class
from deploykit.tasks.yolo_layouts import ROW_FIELDS

# These are the positions of the first fields of a candidate. Only some heads, such as YOLOv5's, have an objectness.
_CENTRE = slice(0, 2)
_SIZE = slice(2, 4)
_BOX = slice(0, 4)
_OBJECTNESS = slice(4, 5)
_ROW_FIELD_AXIS = 2  # The new output is laid out as batch, rows and fields.


@dataclass(frozen=True)
class _DenseHead:
    """The layout of a detector's first output, which has a batch axis, an axis of fields and one of candidates."""

    spec: TensorSpec
    field_axis: int  # It is 1 or 2.
    class_scores: slice
    has_objectness: bool
    is_oriented: bool
    details: dict[str, int]  # This holds the name and the width of the part after the class scores, if there is one.

    @classmethod
    def of(cls, signature: Signature) -> "_DenseHead":
        spec = signature.outputs[0]
        parts = {part.name: part for part in signature.parts if part.axis}
        field_axis = parts["boxes"].axis
        scores_stop = parts["scores"].stop or 0
        detail_width = spec.shape[field_axis] - scores_stop
        return cls(
            spec=spec,
            field_axis=field_axis,
            class_scores=slice(parts["scores"].start, scores_stop),
            has_objectness="objectness" in parts,
            is_oriented="angles" in parts,
            details={name: detail_width for name, part in parts.items() if part.start == scores_stop},
        )

    @property
    def field_count(self) -> int:
        return self.spec.shape[self.field_axis]

    @property
    def candidate_count(self) -> int:
        return self.spec.shape[2 if self.field_axis == 1 else 1]

    @property
    def detail_fields(self) -> slice:
        return slice(self.class_scores.stop, self.field_count)


def with_top_k(loaded: LoadedModel, count: int) -> LoadedModel:
    """Returns the model with its first output cut to the `count` best candidates of each image, best first."""
    signature = loaded.signature
    if not task_class(signature.task).finds_objects or signature.part("labels"):
        raise DeploykitError(
            "--top-k picks among a detector's candidates, and this model has none, or picks already.", "Drop --top-k."
        )
    if signature.head:
        raise DeploykitError("--top-k reads only the layouts of YOLOv5 and of YOLOv8 onwards.", "Drop --top-k.")
    head = _DenseHead.of(signature)
    if count > head.candidate_count:
        raise DeploykitError(
            f"--top-k {count} is more than the model has.", f"Give {head.candidate_count} at the most."
        )
    row_fields = ROW_FIELDS | head.details
    rows_spec = TensorSpec(name=head.spec.name, shape=(head.spec.shape[0], count, sum(row_fields.values())))

    model = loaded.source.traced_model.clone()
    _replace_output(model.graph, head, rows_spec, is_dynamic=bool(signature.inputs[0].dynamic_axes))
    reference = _reference_with_rows(loaded.source.reference, head, count)

    row_parts = parts_along(rows_spec.name, _ROW_FIELD_AXIS, row_fields)
    other_parts = [part for part in signature.parts if not part.axis]
    changes = {"outputs": (rows_spec, *signature.outputs[1:]), "parts": (*row_parts, *other_parts), "top_k": count}
    recorded = loaded.recorded
    if recorded is not None:
        recorded = recorded._replace(comparable=False)  # Training scored every candidate.
    return replace(
        loaded,
        source=with_edited_graph(loaded.source, model, reference),
        signature=signature.model_copy(update=changes),
        recorded=recorded,
    )


def _replace_output(graph: ir.Graph, head: _DenseHead, rows_spec: TensorSpec, *, is_dynamic: bool) -> None:
    """Appends the nodes that pick the rows, and makes those rows the graph's first output."""
    batch, count, width = rows_spec.shape
    dense = graph.outputs[0]
    dense.name = f"{rows_spec.name}/dense"
    tape = Tape()
    rows = _record_rows(tape, dense, head, count)
    append_as_module(graph, tape, "top_k")
    graph.outputs[0] = rows
    rows.name = rows_spec.name
    rows.type = ir.TensorType(ir.DataType.FLOAT)
    rows.shape = ir.Shape(["batch" if is_dynamic else batch, count, width])


def _record_rows(tape: Tape, dense: ir.Value, head: _DenseHead, count: int) -> ir.Value:
    """Records the nodes that compute the rows from the dense output. `_best_rows` does the same in numpy."""
    candidates = dense
    if head.field_axis != _ROW_FIELD_AXIS:
        candidates = tape.op("Transpose", [dense], {"perm": [0, 2, 1]})

    class_scores = _record_class_scores(tape, dense, head, head.field_axis)
    scores = tape.op("ReduceMax", [class_scores], {"axes": [head.field_axis], "keepdims": 0})
    best_scores, best_indices = tape.op_multi_out("TopK", [scores, integers(count)], num_outputs=2)
    best_scores = tape.op("Unsqueeze", [best_scores, integers(_ROW_FIELD_AXIS)])
    best_indices = tape.op("Unsqueeze", [best_indices, integers(_ROW_FIELD_AXIS)])
    best_indices = tape.op("Expand", [best_indices, integers(1, 1, head.field_count)])
    picked = tape.op("GatherElements", [candidates, best_indices], {"axis": 1})

    boxes = _record_fields(tape, picked, _BOX)
    if not head.is_oriented:
        boxes = _record_corners(tape, picked)
    picked_scores = _record_class_scores(tape, picked, head, _ROW_FIELD_AXIS)
    classes = tape.op("ArgMax", [picked_scores], {"axis": _ROW_FIELD_AXIS})
    classes = tape.op("Cast", [classes], {"to": int(ir.DataType.FLOAT)})
    columns = [boxes, best_scores, classes]
    if head.details:
        columns.append(_record_fields(tape, picked, head.detail_fields))
    return tape.op("Concat", columns, {"axis": _ROW_FIELD_AXIS})


def _record_class_scores(tape: Tape, candidates: ir.Value, head: _DenseHead, axis: int) -> ir.Value:
    scores = _record_fields(tape, candidates, head.class_scores, axis)
    if not head.has_objectness:
        return scores
    objectness = _record_fields(tape, candidates, _OBJECTNESS, axis)
    return tape.op("Mul", [scores, objectness])


def _record_corners(tape: Tape, picked: ir.Value) -> ir.Value:
    """Records the conversion of boxes from a centre and a size to two corners.

    It uses sums, since a matrix product would count as a layer and so end the decoding that is kept in FP32.
    """
    centre = _record_fields(tape, picked, _CENTRE)
    size = _record_fields(tape, picked, _SIZE)
    half_size = tape.op("Mul", [size, new_constant(np.array(0.5, np.float32))])
    top_left = tape.op("Sub", [centre, half_size])
    bottom_right = tape.op("Add", [centre, half_size])
    return tape.op("Concat", [top_left, bottom_right], {"axis": _ROW_FIELD_AXIS})


def _record_fields(tape: Tape, candidates: ir.Value, fields: slice, axis: int = _ROW_FIELD_AXIS) -> ir.Value:
    return slice_along(tape, candidates, fields.start, fields.stop, axis=axis)


def _reference_with_rows(reference: Runner, head: _DenseHead, count: int) -> Runner:
    """Returns a reference that runs the model, and then picks the rows in numpy."""

    def run(feeds: Tensors) -> Tensors:
        outputs = reference(feeds)
        batch = outputs[head.spec.name].swapaxes(head.field_axis, _ROW_FIELD_AXIS)
        rows = np.stack([_best_rows(candidates, head, count) for candidates in batch])
        return outputs | {head.spec.name: rows}

    return run


def _best_rows(candidates: Array, head: _DenseHead, count: int) -> Array:
    """Returns the rows for one image, whose `candidates` have their fields along the last axis."""
    class_scores = candidates[:, head.class_scores]
    if head.has_objectness:
        class_scores = class_scores * candidates[:, _OBJECTNESS]
    scores = class_scores.max(1).astype(np.float32)
    classes = class_scores.argmax(1)
    boxes = candidates[:, _BOX]
    if not head.is_oriented:
        boxes = to_corners(boxes)
    rows = np.column_stack([boxes, scores, classes, candidates[:, head.detail_fields]]).astype(np.float32)
    best_first = np.argsort(-scores, kind="stable")
    return np.asarray(rows[best_first[:count]])
