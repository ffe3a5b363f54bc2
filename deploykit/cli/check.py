from pathlib import Path
from typing import Annotated

import typer
from typer import Argument

from deploykit.cli import common


def check(
    bundle: Annotated[Path, Argument(help="The folder that export wrote.")], as_json: common.Json = False
) -> None:
    """Compare a bundle's graphs with its stored samples."""
    with common.running(as_json):
        from deploykit.pipeline.check import check_bundle
        from deploykit.report import terminal, wording

        parity = check_bundle(bundle)
    if as_json:
        typer.echo(parity.model_dump_json(indent=2))
    else:
        terminal.print_summary(str(bundle), wording.parity_rows(parity), passed=parity.passed)
    raise typer.Exit(0 if parity.passed else common.GATE_FAILED)
