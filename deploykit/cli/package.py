from pathlib import Path
from typing import Annotated

from typer import Option

from deploykit.cli import common
from deploykit.core.options import Consumer, PackageOptions, TritonBackend


def package(
    bundle: common.Bundle,
    consumer: Annotated[Consumer, Option("--for", help="What will read it.")],
    backend: Annotated[TritonBackend | None, Option(help="Triton's, if not the one that fits the bundle.")] = None,
    output: Annotated[
        Path | None, Option("-o", "--output", metavar="DIR", help="If not ./<name>_triton or ./<name>_deepstream.")
    ] = None,
    as_json: common.Json = False,
) -> None:
    """Write a Triton model repository, or a DeepStream configuration."""
    typed = dict(locals())
    with common.running():
        options = common.options_from(PackageOptions, typed)
        from deploykit.pipeline.package import package

        result = package(bundle, options)
    common.show(
        result, str(result.folder), (("Wrote", str(file)) for file in result.files), result.notes, as_json=as_json
    )
