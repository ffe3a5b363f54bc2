"""Finds the images for a loaded model, and tells whether they are the ones that it was trained with."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath

from deploykit.core.errors import DeploykitError
from deploykit.data.dataset import Dataset
from deploykit.data.opening import default_dataset, locate_recorded, open_dataset
from deploykit.data.options import DataSource
from deploykit.sources.source import Hints, Source
from deploykit.tasks.class_names import are_placeholders


@dataclass(frozen=True)
class DatasetChoice:
    dataset: Dataset | None
    notes: tuple[str, ...]  # These tell the user which images were chosen, or why there are none.
    recorded_location: Path | None  # This is where the dataset that the checkpoint names lies, if it is still there.


def choose_dataset(source: Source, named: DataSource | None) -> DatasetChoice:
    """Opens the dataset that `--data` names, or else the one that the checkpoint records, or else the default one."""
    hints = source.hints
    if named and not source.takes_images and not named.dataset.arrays:
        raise DeploykitError(
            "The model's input is not one batch of images, so images cannot feed it.",
            "Give --data an .npy or .npz file.",
        )
    recorded_location = None
    if hints.dataset and source.takes_images:
        recorded_location = locate_recorded(hints.dataset, source.file)

    dataset: Dataset | None
    if named:
        dataset = named.dataset
        origin = "named with --data"
    elif recorded_location:
        dataset = open_dataset(recorded_location)
        origin = "recorded in the checkpoint"
    else:
        dataset = default_dataset() if source.takes_images else None
        origin = "found there"

    notes = []
    if dataset:
        notes.append(f"Images: {dataset.location} ({origin}).")
    elif hints.dataset:
        notes.append(f"No images: the checkpoint records {hints.dataset}, which is not here. Name it with --data.")
    return DatasetChoice(dataset, tuple(notes), recorded_location)


def is_training_dataset(choice: DatasetChoice, hints: Hints) -> bool:
    """Returns whether the chosen dataset is the one that the checkpoint names, or a copy of it."""
    dataset = choice.dataset
    if dataset is None or not hints.dataset or not isinstance(dataset.location, Path):
        return False
    if choice.recorded_location:
        location = choice.recorded_location.resolve()
        if dataset.location.resolve() in (location, location / "data.yaml"):
            return True
        with suppress(DeploykitError):  # A description whose images have gone says nothing.
            recorded_dataset = open_dataset(choice.recorded_location)
            return _judged_file_names(dataset) <= _judged_file_names(recorded_dataset)
    # The dataset has moved, so its file's name and its classes are all that there is to go by.
    has_same_file = dataset.has_class_folders or dataset.location.name == PureWindowsPath(hints.dataset).name
    return has_same_file and not are_placeholders(hints.names) and dataset.names == hints.names


def _judged_file_names(dataset: Dataset) -> set[str]:
    return {Path(image).name for image in dataset.val or dataset.train}
