"""Works out how a loaded model is used: its task, its preprocessing and its images. Each assumption becomes a note."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath

import numpy as np

from deploykit.core.errors import DeploykitError, listing
from deploykit.core.options import PREPROCESSING_OPTIONS, Interpolation, Precision, Resize, SourceOptions, TaskName
from deploykit.core.signature import Port, Preprocessing, Signature
from deploykit.data.arrays import is_npz
from deploykit.data.dataset import Dataset
from deploykit.data.finding import default_dataset, locate_recorded, open_dataset
from deploykit.data.probes import probe
from deploykit.gate.descriptions import are_placeholders
from deploykit.gate.policy import Recorded
from deploykit.onnxkit.endings import decided_outputs, sigmoid_outputs
from deploykit.onnxkit.simulation import precision_of
from deploykit.sources.source import Hints, Source
from deploykit.tasks.layouts import Clues, find_layout


@dataclass(frozen=True)
class Subject:
    source: Source
    signature: Signature
    dataset: Dataset | None
    recorded: Recorded | None
    input_notes: tuple[str, ...]
    image_notes: tuple[str, ...]

    @property
    def quantised(self) -> bool:
        """An ONNX file that comes with Q/DQ keeps it, since the model may have been trained for those very scales."""
        return precision_of(self.source.raw) is Precision.INT8


def study(source: Source, options: SourceOptions, likely: TaskName | None = None) -> Subject:
    """`likely` is the task to take where the outputs fit several, and nothing else tells."""
    hints, port, data = source.hints, source.inputs[0], options.data
    takes_images = len(source.inputs) == 1 and port.is_image
    if data and not takes_images and not is_npz(data):
        raise DeploykitError(
            "The model's input is not one batch of images, so images cannot feed it.", "Give --data an .npz."
        )
    recorded = locate_recorded(hints.dataset, source.file) if hints.dataset and takes_images else None
    dataset = open_dataset(where) if (where := data or recorded) else default_dataset() if takes_images else None

    outputs = source.reference(probe(source.inputs, hints.preprocessing, 0).feeds)
    if any(np.isnan(values).any() for values in outputs.values()):
        raise DeploykitError(
            f"{source.name} itself gives NaN.", "Its training has probably diverged. Use an earlier checkpoint."
        )
    size = port.size if takes_images else ()
    likely, graph = hints.task or _task_of_labels(dataset) or likely, source.raw.graph
    clues = Clues(size, len(hints.names), hints.keypoints, likely, sigmoid_outputs(graph), decided_outputs(graph))
    layout = find_layout(outputs, clues, options.task)
    known = hints.preprocessing or (Preprocessing(resize=Resize.LETTERBOX) if layout.task.finds_objects else None)
    signature = Signature(
        task=layout.task,
        inputs=source.inputs,
        outputs=tuple(Port(name=name, shape=values.shape, dtype=values.dtype.name) for name, values in outputs.items()),
        parts=layout.parts,
        preprocessing=_preprocessing(known, options, port.channels, layout.task) if takes_images else None,
        names=_class_names(layout.classes, hints, dataset),
        stride=max(layout.stride, hints.stride),
        keypoints=layout.keypoints,
    )
    as_trained = dataset is not None and hints.size == size and _is_own_dataset(dataset, recorded, hints)
    score = None if hints.score is None else Recorded(hints.score, comparable=as_trained)
    origin = "named with --data" if data else "recorded in the checkpoint" if recorded else "found there"
    notes = tuple(_about_input(signature, hints, options)), tuple(_about_images(dataset, origin, hints))
    return Subject(source, signature, dataset, score, *notes)


def _is_own_dataset(dataset: Dataset, found: Path | None, hints: Hints) -> bool:
    """Whether this is the dataset that the checkpoint names. `found` is where that lies, if it is still there."""
    if not hints.dataset:
        return False
    if found and dataset.location.resolve() in (found.resolve(), found.resolve() / "data.yaml"):
        return True
    if found:
        with suppress(DeploykitError):  # A description whose images have gone says nothing.
            own = open_dataset(found)
            known = {Path(image).name for image in own.val or own.train}
            return all(Path(image).name in known for image in dataset.val or dataset.train)
    # It has moved, so its file's name and its classes are all that there is to go by.
    same_file = dataset.has_class_folders or dataset.location.name == PureWindowsPath(hints.dataset).name
    return same_file and not are_placeholders(hints.names) and dataset.names == hints.names


def _task_of_labels(dataset: Dataset | None) -> TaskName | None:
    if dataset and dataset.has_class_folders:
        return TaskName.CLASSIFY
    return TaskName.LANDMARKS if dataset and dataset.points else None


def _preprocessing(
    known: Preprocessing | None, options: SourceOptions, channels: int, task: TaskName
) -> Preprocessing | None:
    given = {name: value for name in PREPROCESSING_OPTIONS if (value := getattr(options, name)) is not None}
    for name in ("mean", "std"):
        if len(given.get(name, [0])) not in (1, channels):
            raise DeploykitError(
                f"--{name} has {len(given[name])} numbers.", f"Give one, or one for each of {channels} channels."
            )
    if not known and not given:
        return None
    # Nothing says how such a classifier's images were resized, and nearly all are trained with torchvision's default.
    if task is TaskName.CLASSIFY and (not known or options.resize not in (None, known.resize)):
        given.setdefault("interpolation", Interpolation.BILINEAR)
    return Preprocessing(**(known or Preprocessing()).model_dump() | given)


def _class_names(classes: int | None, hints: Hints, dataset: Dataset | None) -> tuple[str, ...]:
    """`classes` is None where the outputs do not show their number."""
    offered = (hints.names, dataset.names if dataset else ())
    fitting = (names for names in offered if names and classes in (None, len(names)))
    return next(fitting, tuple(f"class_{index}" for index in range(classes or 0)))


def _about_input(signature: Signature, hints: Hints, options: SourceOptions) -> Iterator[str]:
    shapes = ", ".join("x".join(map(str, port.shape)) for port in signature.inputs)
    recorded = " (the size is the checkpoint's)" if hints.size and not options.size else ""
    yield from hints.notes
    yield f"Task: {signature.task}. Input: {shapes}{recorded}."
    if options.dynamic and signature.takes_images and signature.inputs[0].dynamic_axes == (0,):
        yield "Only the batch is dynamic, since the model takes no other image size."
    if signature.preprocessing:
        yield f"Preprocessing: {signature.preprocessing}."


def _about_images(dataset: Dataset | None, origin: str, hints: Hints) -> Iterator[str]:
    if dataset:
        yield f"Images: {dataset.location} ({origin})."
    elif hints.dataset:
        yield f"No images: the checkpoint records {hints.dataset}, which is not here. Name it with --data."


def require_same_classes(dataset: Dataset, signature: Signature) -> None:
    ours, theirs = ([name.strip().casefold() for name in names] for names in (signature.names, dataset.names))
    unnamed = are_placeholders(ours) or are_placeholders(theirs)
    some_folders = dataset.has_class_folders and set(dataset.names) <= set(signature.names)
    # Folders are often named by an id, such as n01440764, where the model has a word.
    renamed = unnamed or (dataset.has_class_folders and not set(ours) & set(theirs))
    if theirs and ours != theirs and not some_folders and not (len(ours) == len(theirs) and renamed):
        raise DeploykitError(
            f"The model has {len(ours)} classes ({listing(signature.names, 4)}), "
            f"but {dataset.location} has {len(theirs)} ({listing(dataset.names, 4)}).",
            "Give --data the model's own dataset. For images of another, name their folder with --calib.",
        )
