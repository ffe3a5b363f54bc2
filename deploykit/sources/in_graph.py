"""Moves work from the host into the graph, as `--frame`, `--raw-input` and `--top-k` ask.

Each option changes the traced graph and the signature. It makes the same change to the reference in numpy, so the gate
checks the new nodes like any others.
"""

from deploykit.core.choices import ResizeForm
from deploykit.sources.frame import with_frame
from deploykit.sources.raw_input import with_raw_input
from deploykit.sources.signature_inference import LoadedModel
from deploykit.sources.smallest_side import with_smallest_side
from deploykit.sources.top_k import with_top_k


def with_work_in_graph(
    loaded: LoadedModel,
    *,
    frame: tuple[int, int] | None,
    raw_input: bool,
    top_k: int | None,
    resize_form: ResizeForm = ResizeForm.RESIZE,
) -> LoadedModel:
    """Returns the model with the preprocessing, the choice of candidates, or both within its graph."""
    if frame:
        loaded = with_frame(loaded, frame, resize_form)
    if raw_input and not loaded.signature.inputs[0].takes_frames:
        loaded = with_raw_input(loaded)
    if top_k:
        loaded = with_top_k(loaded, top_k)
    return with_smallest_side(loaded)
