"""The options that say what a model must meet to pass."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from deploykit.core.choices import Precision
from deploykit.core.errors import DeploykitError
from deploykit.core.options import FINITE, NOT_NEGATIVE, CountOrAll, Number, OneOf, Option, Options, Switch
from deploykit.tasks.options import CONF

VAL_IMAGES = CountOrAll("How many images judge the model. [default: 1000]", metavar="N|all")

MetricFunction = Callable[[Callable[..., list[Any]]], Any]  # It takes `run`, and returns a score.


class MetricFile(NamedTuple):
    path: Path
    function: str


class FileOrFunction(Option[MetricFunction | str | None, MetricFunction | MetricFile | None]):
    """A function in a file, written `FILE.py:FUNCTION`. From Python, it may be the function itself."""

    def convert(self, value: Any) -> Any:
        if callable(value) or isinstance(value, MetricFile):
            return value
        file, _, function = str(value).strip().rpartition(":")
        if not file or not function.isidentifier():
            raise DeploykitError(f"{self.flag} {value} names no function.", "Write it like evaluate.py:score.")
        if not Path(file).is_file():
            raise DeploykitError(f"{file} does not exist.", f"Give {self.flag} a Python file, as in evaluate.py:score.")
        return MetricFile(Path(file), function)


@dataclass(kw_only=True)
class MetricOptions(Options):
    """The user's own metric, which `export`, `check` and `build` can all judge by."""

    metric: FileOrFunction = FileOrFunction(
        "Judge by this function in place of labels. It takes run(*inputs), and returns a score in points.",
        metavar="FILE.py:FUNCTION",
    )
    lower_is_better: Switch[bool] = Switch("The score of --metric is an error, and should be low.", default=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.lower_is_better and self.metric is None:
            raise DeploykitError("--lower-is-better is about --metric, and there is none.", "Give one, or drop it.")


@dataclass(kw_only=True)
class GateOptions(MetricOptions):
    """What both `export` and `check` hold a model to."""

    max_drop: Number[float | None] = Number(
        float, NOT_NEGATIVE, "Largest accuracy loss allowed, in points. [default: 1, or 0.1 for NME]", metavar="POINTS"
    )
    min_score: Number[float | None] = Number(float, FINITE, "The worst score that passes.", metavar="POINTS")
    val_images: CountOrAll = VAL_IMAGES
    conf: Number[float | None] = CONF
    seed: Number[int] = Number(
        int, NOT_NEGATIVE, "The seed that draws the images and the probes.", default=0, metavar="N"
    )


@dataclass(kw_only=True)
class ParityOptions(GateOptions):
    """What `check` can ask of a finished model, beyond that."""

    precision: OneOf[Precision | None] = OneOf(
        Precision, "The precision to expect. An FP16 or INT8 file needs this, labelled images or --metric."
    )
    atol: Number[float | None] = Number(
        float, NOT_NEGATIVE, "Hold each value to atol + rtol * |reference|, in place of the usual limits.", metavar="X"
    )
    rtol: Number[float | None] = Number(float, NOT_NEGATIVE, "The relative part of that tolerance.", metavar="X")
