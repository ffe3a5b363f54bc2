"""The command line: parse, call, print. Each command imports what it needs only once it runs."""

import io
import sys
from importlib.metadata import version
from typing import Annotated

import typer

from deploykit.cli.bench import bench
from deploykit.cli.build import build
from deploykit.cli.check import check
from deploykit.cli.common import with_exit_codes
from deploykit.cli.doctor import doctor
from deploykit.cli.export import export
from deploykit.cli.inspect import inspect
from deploykit.cli.package import package
from deploykit.cli.predict import predict

app = typer.Typer(
    help="From a trained vision checkpoint to a fast, verified model on an edge device.",
    epilog="Exit codes: 0 done, 1 a gate failed, 2 the input or the machine is at fault, 3 deploykit crashed.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)
for command in (export, check, build, predict, bench, package, inspect, doctor):
    app.command()(with_exit_codes(command))


def _print_version(asked: bool) -> None:
    if asked:
        typer.echo(version("deploykit"))
        raise typer.Exit


@app.callback()
def _options(
    _: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    pass


def main() -> None:
    # A Windows pipe cannot encode every name, and a summary is worth more than one character of it.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    app(prog_name="deploykit")
