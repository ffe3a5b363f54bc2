"""The options and the error handling that commands share."""

import json
import re
import sys
import traceback
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, redirect_stdout
from dataclasses import fields
from functools import wraps
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NoReturn, TypeVar

import typer
from typer import Argument, Option

from deploykit.core.errors import DeploykitError
from deploykit.core.options import ImageCount, Interpolation, PConvForm, Provider, Resize, TaskName

if TYPE_CHECKING:
    from deploykit.core.results import Result

T = TypeVar("T")
GATE_FAILED, BAD_INPUT, CRASHED = 1, 2, 3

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
Filter = Annotated[Interpolation | None, Option(help="The filter that resizes them. All but opencv antialias.")]
Data = Annotated[
    Path | None, Option(metavar="PATH", help="A data.yaml, class folders, images, a video, a WFLW list or an .npz.")
]
MaxDrop = Annotated[
    float | None, Option(metavar="POINTS", help="Largest accuracy loss allowed, in points. [default: 1; 0.1 of NME]")
]
MinScore = Annotated[float | None, Option(metavar="POINTS", help="The worst score that passes.")]
ValImages = Annotated[str | None, Option(metavar="N|all", help="How many images judge the model. [default: 1000]")]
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


def _image_count(text: str) -> ImageCount:
    if text.strip().lower() == "all":
        return "all"
    try:
        return int(text)
    except ValueError as error:
        raise DeploykitError(f"--val-images {text} is not a count.", "Give a whole number, or `all`.") from error


def options_from(options: type[T], typed: Mapping[str, Any]) -> T:
    """The options among a command's arguments. One that was not given keeps its default."""
    parsers: dict[str, Callable[[Any], object]] = {
        "imgsz": _size,
        "mean": _numbers,
        "std": _numbers,
        "val_images": _image_count,
    }
    given = (field.name for field in fields(options) if typed.get(field.name) is not None)  # type: ignore[arg-type]
    return options(**{name: parsers[name](typed[name]) if name in parsers else typed[name] for name in given})


def running() -> AbstractContextManager[object]:
    """Keeps standard output for the result, whatever a model's code prints."""
    return redirect_stdout(sys.stderr)


def with_exit_codes(command: Callable[..., None]) -> Callable[..., None]:
    """Turns bad input into exit 2 and a crash into exit 3, so that 1 only ever means that a gate failed."""

    @wraps(command)
    def guarded(**arguments: Any) -> None:
        try:
            command(**arguments)
        except typer.Exit:
            raise
        except DeploykitError as error:
            _stop(error, BAD_INPUT, as_json=arguments["as_json"])
        except (OSError, ImportError) as error:
            remedy = (
                "Run `deploykit doctor`." if isinstance(error, ImportError) else "Check the path and its permissions."
            )
            _stop(DeploykitError(str(error), remedy), BAD_INPUT, as_json=arguments["as_json"])
        except (Exception, SystemExit) as error:  # A model's own code may call sys.exit, even with 0.
            traceback.print_exc()
            crash = DeploykitError(f"deploykit crashed: {error!r}.", "Please report this, with the traceback.")
            _stop(crash, CRASHED, as_json=arguments["as_json"])

    return guarded


def _stop(error: DeploykitError, code: int, *, as_json: bool) -> NoReturn:
    typer.echo(f"Error: {error}", err=True)
    if as_json:
        typer.echo(json.dumps({"passed": False, "error": error.cause, "remedy": error.remedy}))
    raise typer.Exit(code) from None


def show(
    result: "Result",
    title: str,
    rows: Iterable[tuple[str, str]],
    notes: Iterable[str] = (),
    *,
    as_json: bool,
    failure_code: int = GATE_FAILED,
) -> None:
    from deploykit.report import terminal

    terminal.print_notes(notes)
    if as_json:
        typer.echo(result.model_dump_json(indent=2).encode())  # JSON is UTF-8, whatever the terminal is.
    else:
        terminal.print_summary(title, rows, passed=result.passed)
    raise typer.Exit(0 if result.passed else failure_code)
