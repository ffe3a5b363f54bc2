"""The options that say how to load a model and how to feed it."""

from collections.abc import Sequence
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from deploykit.core.choices import Background, BoxFormat, Interpolation, Resize, TaskName
from deploykit.core.errors import DeploykitError
from deploykit.core.options import (
    ABOVE_ZERO,
    REQUIRED,
    AnyPath,
    ChannelValues,
    ImageSize,
    Number,
    OneOf,
    Option,
    Options,
    Repeated,
    Switch,
    Text,
    given_in,
)
from deploykit.data.options import DATA, PathOrIterable

if TYPE_CHECKING:
    from torch import nn

    from deploykit.core.record import Tensors

Model: TypeAlias = "Path | nn.Module"
PREPROCESSING_OPTIONS = ("resize", "interpolation", "mean", "std", "bgr")
_DATASET_SUFFIXES = (".yaml", ".yml", ".json")
_NAME_FILE_SUFFIXES = (".txt", ".names", *_DATASET_SUFFIXES)


class PathOrModule(Option["AnyPath | nn.Module", Model]):
    """A path that must be given. From Python, it may be a PyTorch module instead."""

    command_line_type = Path

    def __init__(self, description: str) -> None:
        super().__init__(description, default=REQUIRED)

    def convert(self, value: Any) -> Any:
        return Path(value) if isinstance(value, str | PathLike) else value


class ClassNames(Option[AnyPath | Sequence[str] | None, tuple[str, ...] | None]):
    """Names with commas between them, or a text file with one on each line. From Python, they may be a list."""

    def convert(self, value: Any) -> tuple[str, ...]:
        if isinstance(value, PathLike) or (isinstance(value, str) and value.lower().endswith(_NAME_FILE_SUFFIXES)):
            value = self._lines_of(Path(value))
        elif isinstance(value, str):
            value = value.split(",")
        names = tuple(name.strip() for name in self._validate(value, list[str]))
        if not names or not all(names):
            raise DeploykitError(
                f"{self.flag} has an empty name.", "Give one name for each class, in the model's order."
            )
        return names

    def _lines_of(self, file: Path) -> list[str]:
        from deploykit.data.dataset import text_lines

        if file.suffix.lower() in _DATASET_SUFFIXES:
            raise DeploykitError(
                f"{self.flag} takes a text file, and {file} describes a dataset.", "Give it to --data."
            )
        if not file.is_file():
            raise DeploykitError(f"{file} does not exist.", f"Give {self.flag} a file, or names such as cat,dog.")
        return "\n".join(text_lines(file)).strip().splitlines()


@dataclass(kw_only=True)
class SourceOptions(Options):
    """How to load a model and feed it. Whatever is left out is taken from the checkpoint."""

    data: PathOrIterable = DATA
    code: Repeated[AnyPath, Path] = Repeated(
        Path, "A folder or a script that defines the checkpoint's classes. It can be repeated.", metavar="PATH"
    )
    arch: Text = Text(
        "The architecture of a state dict: a built-in name, timm:NAME or module:callable. "
        "The last two take arguments, as in 'nets:Net(width=0.5)'.",
        metavar="NAME",
    )
    names: ClassNames = ClassNames(
        "The names of the classes, in the model's order. [default: the checkpoint's, or else the dataset's]",
        metavar="A,B|FILE.txt",
    )
    task: Text = Text(f"What the outputs mean: {', '.join(TaskName)}. [default: what the outputs show]", metavar="NAME")
    box_format: OneOf[BoxFormat | None] = OneOf(
        BoxFormat,
        "How a detector writes a box. A last n means fractions of the input. [default: what the outputs show]",
    )
    background: OneOf[Background | None] = OneOf(
        Background, "Which of a detector's class scores stands for no object. [default: what the outputs show]"
    )
    imgsz: ImageSize = ImageSize("The input size, in pixels. [default: the checkpoint's]", metavar="N|HxW")
    batch: Number[int | None] = Number(int, ABOVE_ZERO, "The batch size. [default: 1]", metavar="N")
    dynamic: Switch[bool] = Switch("Let the batch size, the height and the width vary.", default=False)
    dynamic_batch: Switch[bool] = Switch(
        "Let only the batch size vary. An engine takes batches up to --batch.", default=False
    )
    mean: ChannelValues = ChannelValues("The values to subtract from pixels that run from 0 to 1.", metavar="R,G,B")
    std: ChannelValues = ChannelValues("The values to divide the pixels by, after --mean.", metavar="R,G,B")
    bgr: Switch[bool | None] = Switch("The channel order that the model reads.", flags=["--bgr/--rgb"])
    resize: OneOf[Resize | None] = OneOf(Resize, "How an image is brought to the input size.")
    interpolation: OneOf[Interpolation | None] = OneOf(
        Interpolation, "The filter that resizes images. Every one but opencv antialiases."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.dynamic and self.dynamic_batch:
            raise DeploykitError(
                "--dynamic lets the sides vary, and --dynamic-batch fixes them.", "Drop one of the two."
            )
        if self.mean and max(self.mean) > 1:
            raise DeploykitError(
                "--mean is above 1, but it applies to pixels already scaled to 0..1.", "Divide --mean and --std by 255."
            )
        if self.std and min(self.std) <= 0:
            raise DeploykitError("--std must be above 0.", "Give 1 for a model that does not divide its input.")

    @property
    def frame_size(self) -> tuple[int, int] | None:
        """The height and the width of the camera's frames, for a command that has --frame."""
        return None

    @property
    def sample_arrays(self) -> "Tensors":
        """The arrays that --data gives as ready-made inputs, or none if it gives images or nothing."""
        return self.data.dataset.arrays if self.data else {}

    def loading_flags_given(self) -> list[str]:
        """Returns the flags that were given and that only matter when a model is loaded."""
        flags = []
        for option in given_in(self, SourceOptions):
            if option is not DATA:
                on, _, off = option.flag.partition("/")
                flags.append(off if off and not getattr(self, option.name) else on)
        return flags
