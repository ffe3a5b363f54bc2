"""Loads a model so that it can be compared with a bundle that was exported from it."""

from dataclasses import replace

from deploykit.core.choices import TaskName
from deploykit.core.errors import DeploykitError
from deploykit.core.signature import Signature
from deploykit.sources.in_graph import with_work_in_graph
from deploykit.sources.options import SourceOptions
from deploykit.sources.signature_inference import LoadedModel


def options_matching(signature: Signature, options: SourceOptions) -> SourceOptions:
    """Returns the options that load the model at the bundle's own input shape, and read its outputs alike."""
    spec = signature.inputs[0]
    size = spec.size if signature.takes_images else options.imgsz
    batch = spec.shape[0] if spec.shape else None
    dynamic = bool(spec.dynamic_axes)
    size_conflicts = options.imgsz not in (None, size)
    batch_conflicts = options.batch not in (None, batch)
    if size_conflicts or batch_conflicts or (options.dynamic and not dynamic):
        raise DeploykitError(
            f"The bundle was exported for {'dynamic' if dynamic else 'fixed'} inputs of {list(spec.shape)}.",
            "Drop --imgsz, --batch and --dynamic.",
        )
    # What a later release would recognize must not change how a bundle of plain tensors is checked.
    task = options.task or (signature.task if signature.task == TaskName.TENSORS else None)
    if signature.head:
        options = replace(
            options,
            box_format=options.box_format or signature.head.box_format,
            background=options.background or signature.head.background,
        )
    return replace(options, task=task, imgsz=size, batch=batch, dynamic=dynamic)


def with_same_work_in_graph(loaded: LoadedModel, exported: Signature) -> LoadedModel:
    """Gives the model the bundle's `--raw-input` and `--top-k`, so that the two take and give the same tensors."""
    if exported.within_graph:
        signature = loaded.signature.model_copy(update={"preprocessing": exported.within_graph})
        loaded = replace(loaded, signature=signature)
    return with_work_in_graph(loaded, raw_input=exported.inputs[0].takes_frames, top_k=exported.top_k)
