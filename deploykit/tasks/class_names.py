"""Compares a model's class names with a dataset's."""

import unicodedata
from collections.abc import Sequence

from deploykit.core.errors import DeploykitError, listing
from deploykit.core.signature import Signature
from deploykit.data.dataset import Dataset


def are_placeholders(names: Sequence[str]) -> bool:
    """Returns whether these names only number the classes, as tools do when they know no better."""
    return all(name.casefold() in (f"class_{n}", f"class{n}", str(n)) for n, name in enumerate(names))


def require_same_classes(dataset: Dataset, signature: Signature) -> None:
    """Raises unless the dataset's labels can stand for the model's classes, number for number."""
    if not _have_same_classes(dataset, signature):
        raise _other_classes(dataset, signature)


def require_same_leading_classes(dataset: Dataset, signature: Signature) -> None:
    """Does the same for a model that may have more classes after the dataset's, such as one for the unlabelled."""
    if signature.names:
        require_same_classes(dataset, signature.model_copy(update={"names": signature.names[: len(dataset.names)]}))


def _other_classes(dataset: Dataset, signature: Signature) -> DeploykitError:
    return DeploykitError(
        f"The model has {len(signature.names)} classes ({listing(signature.names, 4)}), "
        f"but {dataset.location} has {len(dataset.names)} ({listing(dataset.names, 4)}).",
        "Give --data the model's own dataset. For images of another, name their folder with --calib.",
    )


def model_classes_of(dataset: Dataset, signature: Signature) -> dict[int, int] | None:
    """Returns the model's class for each of the dataset's that has an object, or None if the numbers are the same.

    Where the format names its classes they are matched by name, so their ids and their order do not matter.
    """
    in_use = dataset.annotations.classes_in_use if dataset.annotations else None
    if in_use is None:
        require_same_classes(dataset, signature)
        return None
    names = signature.names
    if are_placeholders(names) and not are_placeholders(dataset.names):
        orders = (dataset.names, dataset.names_by_id)
        names = next((order for order in orders if len(names) in (0, len(order))), ())
        if not names:
            raise _other_classes(dataset, signature)
    # If a model has a name twice, as one that kept Roboflow's parent category may, the later one is the real one.
    index_of = {name: index for index, name in enumerate(_normalized(names))}
    dataset_names = _normalized(dataset.names)
    if unknown := [dataset.names[index] for index in sorted(in_use) if dataset_names[index] not in index_of]:
        raise DeploykitError(
            f"{dataset.location} has objects of classes that the model lacks: {listing(unknown, 4)}. "
            f"The model has {listing(names, 4)}.",
            "If they are only spelt otherwise, give --names the dataset's spelling, in the model's order. "
            "For images of another dataset, use --calib.",
        )
    return {index: index_of[dataset_names[index]] for index in in_use}


def _have_same_classes(dataset: Dataset, signature: Signature) -> bool:
    model_names = _normalized(signature.names)
    dataset_names = _normalized(dataset.names)
    if not dataset_names or model_names == dataset_names:
        return True
    if dataset.has_class_folders and set(dataset.names) <= set(signature.names):
        return True
    if len(model_names) != len(dataset_names):
        return False
    if are_placeholders(model_names) or are_placeholders(dataset_names):
        return True
    # Folders are often named by an id, such as n01440764, where the model has a word.
    return dataset.has_class_folders and set(model_names).isdisjoint(dataset_names)


def _normalized(names: Sequence[str]) -> list[str]:
    return [unicodedata.normalize("NFC", name).strip().casefold() for name in names]
