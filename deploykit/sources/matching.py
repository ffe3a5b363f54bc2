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
    size = signature.network_size if signature.takes_images else options.imgsz
    batch = spec.shape[0] if spec.shape else None
    dynamic = bool(spec.dynamic_axes)
    only_batch = spec.dynamic_axes == (0,)
    size_conflicts = options.imgsz not in (None, size)
    batch_conflicts = options.batch not in (None, batch)
    if size_conflicts or batch_conflicts or ((options.dynamic or options.dynamic_batch) and not dynamic):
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
    return replace(
        options, task=task, imgsz=size, batch=batch, dynamic=dynamic and not only_batch, dynamic_batch=only_batch
    )


def with_same_work_in_graph(loaded: LoadedModel, exported: Signature) -> LoadedModel:
    """Gives the model the bundle's `--frame`, `--raw-input` and `--top-k`, so that the two have the same tensors."""
    if exported.within_graph:
        signature = loaded.signature.model_copy(update={"preprocessing": exported.within_graph})
        loaded = replace(loaded, signature=signature)
    spec = exported.inputs[0]
    frame = spec.size if exported.frame else None
    return with_work_in_graph(loaded, frame=frame, raw_input=spec.takes_frames, top_k=exported.top_k)
