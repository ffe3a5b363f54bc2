"""Holds the precisions that an engine's layers really got to the ones that the plan insists on."""

from collections.abc import Sequence

from deploykit.bundle.reading import Bundle
from deploykit.core.errors import DeploykitError, listing
from deploykit.core.options import Precision
from deploykit.core.results import Check, EngineLayer


def audit_layers(bundle: Bundle, layers: Sequence[EngineLayer]) -> tuple[list[Check], list[str]]:
    """The checks, and notes on what the inspector does not show."""
    plan = bundle.plan()
    promised = {
        name: block.name
        for block in bundle.manifest.result.rewrites.blocks
        for name in block.convolutions
        if plan.layer(name).pinned and plan.layer(name).precision is Precision.FP16
    }
    if not promised:
        return [], []
    if not layers:
        raise DeploykitError(
            "The engine does not record its layers' precisions, so its PConvs cannot be shown to be FP16.",
            "Build it with --profilingVerbosity=detailed.",
        )
    # The copies and conversions around a convolution can carry its name too.
    kernels = [layer for layer in layers if "conv" in layer.kind.lower() or layer.kind in ("correlation", "gemm")]
    got = {name: {layer.precision for layer in kernels if name in layer.nodes} - {None} for name in promised}
    wrong = sorted({promised[name] for name, precisions in got.items() if precisions - {Precision.FP16}})
    unseen = sorted({promised[name] for name, precisions in got.items() if not precisions})
    check = Check(
        subject="the engine",
        name="the number of PConvs that are not FP16",
        value=len(wrong),
        limit=0,
        remedy=f"TensorRT chose another precision for {listing(wrong)}. Use `deploykit build` or trtexec.sh.",
    )
    notes = [f"The inspector shows no kernel of its own for {listing(unseen)}, so FP16 there is unconfirmed."]
    return [check], notes if unseen else []
