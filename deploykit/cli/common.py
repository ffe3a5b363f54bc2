"""The options and the error handling that commands share."""

import json
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, redirect_stdout
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

import typer
from typer import Argument, Option

from deploykit.core.errors import DeploykitError
from deploykit.core.options import PConvForm, Provider, Resize, TaskName

if TYPE_CHECKING:
    from deploykit.core.record import Record

T = TypeVar("T")
GATE_FAILED, BAD_INPUT = 1, 2

Model = Annotated[Path, Argument(help="A PyTorch checkpoint or an ONNX file.")]
Target = Annotated[
    str | None,
    Option(metavar="NAME", help="jetpack5, jetpack6 (the default), jetpack7, tensorrt, onnxruntime, openvino or ncnn."),
]
PConv = Annotated[PConvForm, Option(help="The form to write each PConv in.")]
Code = Annotated[
    list[Path] | None, Option(metavar="PATH", help="A folder or script with the checkpoint's classes. Repeatable.")
]
Arch = Annotated[
    str | None, Option(metavar="NAME", help="For a state dict: a built-in name, timm:NAME or module:callable.")
]
Task = Annotated[TaskName | None, Option(help="What the outputs mean, if they do not show it.")]
Imgsz = Annotated[str | None, Option(metavar="N|HxW", help="The input size, if not the checkpoint's.")]
Batch = Annotated[int | None, Option(metavar="N", help="The batch size, if not 1.")]
Dynamic = Annotated[bool, Option("--dynamic", help="Leave batch, height and width open.")]
Mean = Annotated[str | None, Option(metavar="R,G,B", help="Subtracted from pixels in 0..1.")]
Std = Annotated[str | None, Option(metavar="R,G,B", help="Divides them afterwards.")]
Bgr = Annotated[bool | None, Option("--bgr/--rgb", help="The channel order that the model reads.", show_default=False)]
ResizeMode = Annotated[Resize | None, Option(help="How images are brought to the input size.")]
Data = Annotated[
    Path | None, Option(metavar="PATH", help="A data.yaml, class folders, images, a video, a WFLW list or an .npz.")
]
MaxDrop = Annotated[float | None, Option(metavar="POINTS", help="The accuracy that may be lost, if not 1 point.")]
Conf = Annotated[float | None, Option(metavar="P", help="The score from which you use a detection, if not 0.25.")]
Seed = Annotated[int, Option(metavar="N", help="Draws other images and probes.", show_default=False)]
Bundle = Annotated[Path, Argument(help="The folder that export wrote.")]
Engine = Annotated[Path | None, Option(metavar="FILE", help="A TensorRT engine that was built from the bundle.")]
OrtProvider = Annotated[Provider | None, Option(help="Run model.onnx on ONNX Runtime, with this provider.")]
Threads = Annotated[int | None, Option(metavar="N", help="For a runtime on the CPU, if not its own choice.")]
Iou = Annotated[float, Option(metavar="X", help="The overlap above which NMS drops a box.")]
Json = Annotated[bool, Option("--json", help="Print the result as JSON.")]


def _size(text: str) -> tuple[int, int]:
    if not (match := re.fullmatch(r"\s*(\d+)\s*(?:[xX*, ]\s*(\d+)\s*)?", text)):
        raise DeploykitError(
            f"--imgsz {text} is not a size.", "Give pixels, such as 640, or 384x640 for height and width."
        )
    return int(match[1]), int(match[2] or match[1])


def _numbers(text: str) -> list[float]:
    try:
        return [float(word) for word in text.strip("[]() ").replace(",", " ").split()]
    except ValueError as error:
        raise DeploykitError(f"{text} is not a list of numbers.", "Write it like 0.485,0.456,0.406.") from error


def options_from(options: type[T], typed: Mapping[str, Any]) -> T:
    """The options among a command's arguments. One that was not given keeps its default."""
    parsers: dict[str, Callable[[Any], object]] = {"imgsz": _size, "mean": _numbers, "std": _numbers}
    given = (field.name for field in fields(options) if typed.get(field.name) is not None)  # type: ignore[arg-type]
    return options(**{name: parsers[name](typed[name]) if name in parsers else typed[name] for name in given})


@contextmanager
def running(as_json: bool) -> Iterator[None]:
    """Keeps standard output for the result, whatever a model's code prints, and turns bad input into exit 2."""
    try:
        with redirect_stdout(sys.stderr):
            yield
    except (DeploykitError, OSError, ImportError) as raised:
        remedy = "Run `deploykit doctor`." if isinstance(raised, ImportError) else "Check the path and its permissions."
        error = raised if isinstance(raised, DeploykitError) else DeploykitError(str(raised), remedy)
        typer.echo(f"Error: {error}", err=True)
        if as_json:
            typer.echo(json.dumps({"error": error.cause, "remedy": error.remedy}))
        raise typer.Exit(BAD_INPUT) from None


def show(
    result: "Record",
    title: str,
    rows: Iterable[tuple[str, str]],
    notes: Iterable[str] = (),
    *,
    as_json: bool,
    passed: bool = True,
    failure_code: int = GATE_FAILED,
) -> None:
    from deploykit.report import terminal

    terminal.print_notes(notes)
    if as_json:
        typer.echo(result.model_dump_json(indent=2).encode())  # JSON is UTF-8, whatever the terminal is.
    else:
        terminal.print_summary(title, rows, passed=passed)
    raise typer.Exit(0 if passed else failure_code)
