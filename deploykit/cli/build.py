from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from deploykit.cli import common
from deploykit.core.options import BuildOptions


def build(
    bundle: Annotated[Path, Argument(help="The folder that export wrote.")],
    compute_capability: Annotated[
        str | None, Option(metavar="X.Y", help="Build with TensorRT-RTX for such a GPU, which need not be present.")
    ] = None,
    as_json: common.Json = False,
) -> None:
    """Build a bundle's TensorRT engine, on the device that will run it."""
    with common.running(as_json):
        from deploykit.pipeline.build import build
        from deploykit.report import terminal, wording

        result = build(bundle, BuildOptions(compute_capability=compute_capability), terminal.Bars())
    common.show(result, str(bundle), wording.build_rows(result), as_json=as_json)
