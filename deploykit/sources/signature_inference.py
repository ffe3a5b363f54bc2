"""Works out how a loaded model is used: its task, its preprocessing and its images. Each assumption becomes a note."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from deploykit.core.choices import Interpolation, Precision, Resize, TaskName
from deploykit.core.errors import DeploykitError, counted
from deploykit.core.logs import logged_stage
from deploykit.core.record import Tensors
from deploykit.core.signature import Preprocessing, Signature, TensorSpec
from deploykit.data.dataset import Dataset
from deploykit.data.probes import probe
from deploykit.gate.policy import RecordedScore
from deploykit.gate.samples import Reference
from deploykit.onnxkit import endings
from deploykit.onnxkit.simulation import precision_of
from deploykit.sources.datasets import DatasetChoice, choose_dataset, is_training_dataset
from deploykit.sources.options import PREPROCESSING_OPTIONS, SourceOptions
from deploykit.sources.source import Hints, Source, fits_frames
from deploykit.tasks.layouts import Layout, LayoutHints
from deploykit.tasks.registry import find_layout, task_suggested_by


@dataclass(frozen=True)
class LoadedModel:
    """A source, with all that has been inferred about its use."""

    source: Source
    signature: Signature
    dataset: Dataset | None
    recorded: RecordedScore | None  # This is the score that training recorded in the checkpoint.
    input_notes: tuple[str, ...]
    image_notes: tuple[str, ...]

    @property
    def is_quantized(self) -> bool:
        """Whether the graph came with Q/DQ. It then keeps them, since it may have been trained for those scales."""
        return precision_of(self.source.traced_model) is Precision.INT8

    @property
    def reference(self) -> Reference:
        source = self.source
        return Reference(
            source.reference, source.traced_model, source.has_own_reference, source.frozen_branches, self.recorded
        )


@logged_stage("infer the signature")
def infer_signature(source: Source, options: SourceOptions, fallback_task: str | None = None) -> LoadedModel:
    """Runs the model once, and infers its signature from its outputs, its hints and the options.

    `fallback_task` is taken if the outputs fit several tasks, and neither the checkpoint nor the dataset suggests one.
    """
    choice = choose_dataset(source, options.data)
    outputs = _example_outputs(source)
    layout = find_layout(outputs, _layout_hints(source, choice.dataset, options, fallback_task), options.task)
    output_specs = [
        TensorSpec(name=name, shape=values.shape, dtype=values.dtype.name) for name, values in outputs.items()
    ]
    signature = Signature(
        task=layout.task,
        inputs=source.inputs,
        outputs=tuple(output_specs),
        parts=layout.parts,
        preprocessing=_preprocessing(source, options, layout),
        names=_class_names(layout.classes, options.names, source.hints, choice.dataset),
        stride=max(layout.stride, source.hints.stride),
        keypoints=layout.keypoints,
        head=layout.head,
    )
    _require_letterbox_if_fitted(signature, source.hints, options)
    return LoadedModel(
        source=source,
        signature=signature,
        dataset=choice.dataset,
        recorded=_recorded_score(source, choice),
        input_notes=(*_input_notes(signature, source.hints, options), *layout.notes),
        image_notes=choice.notes,
    )


def _require_letterbox_if_fitted(signature: Signature, hints: Hints, options: SourceOptions) -> None:
    """The size is fitted to a --frame before the outputs can show that the model's images are stretched."""
    preprocessing = signature.preprocessing
    if not options.frame_size or not preprocessing or preprocessing.resize in (Resize.LETTERBOX, Resize.PAD):
        return
    if fits_frames(hints, options):
        raise DeploykitError(
            f"--frame has sized the input for a letterbox, but the model's resizing is {preprocessing.resize}.",
            f"Add --resize {preprocessing.resize}.",
        )


def _example_outputs(source: Source) -> Tensors:
    outputs = source.reference(probe(source.inputs, source.hints.preprocessing, 0).feeds)
    if any(np.isnan(values).any() for values in outputs.values()):
        raise DeploykitError(
            f"{source.name} itself gives NaN.", "Its training has probably diverged. Use an earlier checkpoint."
        )
    return outputs


def _image_size(source: Source) -> tuple[int, ...]:
    """Returns the input's height and width, or nothing if the model does not take images."""
    return source.inputs[0].size if source.takes_images else ()


def _layout_hints(
    source: Source, dataset: Dataset | None, options: SourceOptions, fallback_task: str | None
) -> LayoutHints:
    hints = source.hints
    likely_task = hints.task
    if not likely_task and dataset:
        likely_task = task_suggested_by(dataset)
    graph = source.traced_model.graph
    return LayoutHints(
        size=_image_size(source),
        classes=len(hints.names),
        keypoints=hints.keypoints,
        likely=likely_task or fallback_task,
        sigmoids=endings.sigmoid_outputs(graph),
        decisions=endings.decided_outputs(graph),
        has_attention=endings.has_attention(graph),
        has_top_k_or_nms=endings.has_top_k_or_nms(graph),
        upsamples=endings.upsamples(graph),
        named_classes=len(options.names or hints.names or (dataset.names if dataset else ())),
        box_format=options.box_format,
        background=options.background,
    )


def _recorded_score(source: Source, choice: DatasetChoice) -> RecordedScore | None:
    """Returns the checkpoint's own score. It is comparable only on the same dataset and at the same size."""
    hints = source.hints
    if hints.score is None:
        return None
    is_as_trained = hints.size == _image_size(source) and is_training_dataset(choice, hints)
    return RecordedScore(hints.score, comparable=is_as_trained)


def _preprocessing(source: Source, options: SourceOptions, layout: Layout) -> Preprocessing | None:
    """Returns the model's own preprocessing as the options override it, or None if nothing says what it is."""
    if not source.takes_images:
        return None
    # The layout comes first, since Ultralytics' checkpoints do not record that an RT-DETR's images are stretched.
    known = layout.preprocessing or source.hints.preprocessing
    given = {name: getattr(options, name) for name in PREPROCESSING_OPTIONS if getattr(options, name) is not None}
    channels = source.inputs[0].channels
    for name in ("mean", "std"):
        if name in given and len(given[name]) not in (1, channels):
            raise DeploykitError(
                f"--{name} has {len(given[name])} numbers.", f"Give one, or one for each of {channels} channels."
            )
    if known is None and not given:
        return None
    is_filter_unknown = known is None or options.resize not in (None, known.resize)
    if layout.task == TaskName.CLASSIFY and is_filter_unknown:
        # Nearly all classifiers are trained with torchvision's default filter.
        given.setdefault("interpolation", Interpolation.BILINEAR)
    fields = (known or Preprocessing()).model_dump() | given
    return Preprocessing(**fields)


def _class_names(
    classes: int | None, given: tuple[str, ...] | None, hints: Hints, dataset: Dataset | None
) -> tuple[str, ...]:
    """Returns the class names that the user has given, or else the checkpoint's, the dataset's, or placeholders.

    Names are taken only if there are `classes` of them. That is None where the outputs do not show their number.
    """
    if given:
        _require_a_name_for_each_class(given, classes, hints)
        return given
    from_dataset = (dataset.names, dataset.names_by_id) if dataset else ()
    for names in (hints.names, *from_dataset):
        if names and classes in (None, len(names)):
            return names
    return tuple(f"class_{index}" for index in range(classes or 0))


def _require_a_name_for_each_class(names: tuple[str, ...], classes: int | None, hints: Hints) -> None:
    if classes is None and hints.names:  # The outputs do not show the number of classes, but the checkpoint does.
        classes = len(hints.names)
    if classes in (None, len(names)):
        return
    cause = f"--names has {counted(len(names), 'name')}, but the model has {classes} classes."
    if classes:
        raise DeploykitError(cause, "Give one name for each class.")
    raise DeploykitError(cause, "Drop --names, or name a task that has classes with --task.")


def _input_notes(signature: Signature, hints: Hints, options: SourceOptions) -> Iterator[str]:
    shapes = ", ".join("x".join(map(str, spec.shape)) for spec in signature.inputs)
    size_origin = " (the size is the checkpoint's)" if hints.size and not options.imgsz else ""
    if options.frame_size:
        size_origin = ""
    yield from hints.notes
    yield f"Task: {signature.task}. Input: {shapes}{size_origin}."
    if options.dynamic and signature.takes_images and signature.inputs[0].dynamic_axes == (0,):
        yield "Only the batch is dynamic, since the model takes no other image size."
    if signature.head:
        yield f"Decoding: {signature.head}."
    if signature.preprocessing:
        yield f"Preprocessing: {signature.preprocessing}."
