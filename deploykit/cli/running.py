"""Runs one command, prints its result or its error, and chooses the exit code."""

import importlib
import json
import sys
import traceback
from collections.abc import Mapping
from contextlib import redirect_stdout
from typing import TYPE_CHECKING, Any

import typer

from deploykit.core.errors import DeploykitError
from deploykit.core.logs import CrashError
from deploykit.core.options import Options

if TYPE_CHECKING:
    from deploykit.results import Result

DONE, GATE_FAILED, BAD_INPUT, CRASHED = 0, 1, 2, 3
INTERRUPTED = 130  # A shell gives this code to a command that Ctrl-C has ended.


def run_command(name: str, group: type[Options], arguments: Mapping[str, Any], *, as_json: bool, verbose: bool) -> int:
    """Returns the exit code. Bad input gives 2 and a crash gives 3, so that 1 only ever means that a gate failed."""
    try:
        result = _run(name, group(**arguments), verbose=verbose)
        return _print_result(result, as_json=as_json)
    except DeploykitError as error:
        problem, code = error, BAD_INPUT
    except KeyboardInterrupt:
        remedy = "Run the same command again." + (" It will go on from here." if arguments.get("speedup") else "")
        problem, code = DeploykitError("deploykit was interrupted.", remedy), INTERRUPTED
    except OSError as error:
        problem, code = DeploykitError(str(error), "Check the path and its permissions."), BAD_INPUT
    except ImportError as error:
        problem, code = DeploykitError(str(error), "Run `deploykit doctor`."), BAD_INPUT
    except (Exception, SystemExit) as error:  # A model's own code may call sys.exit, even with 0.
        traceback.print_exc()
        cause = str(error) if isinstance(error, CrashError) else f"deploykit crashed: {error!r}."
        problem, code = DeploykitError(cause, "Please report this, with the traceback."), CRASHED
    typer.echo(f"Error: {problem}", err=True)
    if as_json:
        typer.echo(json.dumps({"passed": False, "error": problem.cause, "remedy": problem.remedy}))
    return code


def _run(name: str, options: Options, *, verbose: bool) -> "Result":
    from deploykit.report import terminal

    # Standard output is kept for the result, whatever a model's code prints.
    with redirect_stdout(sys.stderr), terminal.reporting(verbose=verbose) as progress:
        result: Result = importlib.import_module(f"deploykit.commands.{name}").run(options, progress)
    return result


def _print_result(result: "Result", *, as_json: bool) -> int:
    from deploykit.report import terminal, wording
    from deploykit.results import Diagnosis

    summary = wording.summary_of(result)
    terminal.print_notes(summary.notes)
    if as_json:
        typer.echo(result.model_dump_json(indent=2).encode())  # JSON is UTF-8, whatever the terminal is.
    else:
        terminal.print_summary(summary.title, summary.rows, passed=result.passed)
    if result.passed:
        return DONE
    return BAD_INPUT if isinstance(result, Diagnosis) else GATE_FAILED
