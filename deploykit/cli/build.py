from typing import Annotated

from typer import Option

from deploykit.cli import common
from deploykit.core.options import BuildOptions


def build(
    bundle: common.Bundle,
    data: common.Data = None,
    val_images: common.ValImages = None,
    dla: Annotated[int | None, Option(metavar="N", help="Use this DLA core, and the GPU for what it lacks.")] = None,
    workspace: Annotated[
        float | None, Option(metavar="GIB", help="Scratch memory, if not a quarter of what is free.")
    ] = None,
    ultralytics: Annotated[bool, Option("--ultralytics", help="Also write an engine that YOLO() loads.")] = False,
    compute_capability: Annotated[
        str | None, Option(metavar="X.Y", help="Build with TensorRT-RTX for such a GPU, which need not be present.")
    ] = None,
    as_json: common.Json = False,
) -> None:
    """Build a bundle's TensorRT engine on the device that will run it, and verify it there."""
    typed = dict(locals())
    with common.running():
        options = common.options_from(BuildOptions, typed)
        from deploykit.pipeline.build import build
        from deploykit.report import terminal, wording

        result = build(bundle, options, terminal.Bars())
    common.show(result, str(bundle), wording.build_rows(result), result.notes, as_json=as_json)
