"""Declares options, once for both the command line and Python.

An option is a field of a dataclass whose value is an `Option`. The `Option` holds the help text, and checks and
converts whatever is assigned. A type checker reads the type that a caller may give from `__set__`, and the type that
the code gets from `__get__`. `cli/parameters.py` makes a flag of the same field.

Nothing heavy is imported here, or in any module that declares options, so that `--help` is quick.
"""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any, Generic, Literal, NamedTuple, TypeVar, cast

from deploykit.core.choices import Choice
from deploykit.core.errors import DeploykitError

Given = TypeVar("Given")
Held = TypeVar("Held")
AnyPath = str | PathLike[str]
REQUIRED: Any = object()  # It stands in place of a default, for an option that must be given.


class Option(Generic[Given, Held]):
    """One option. A caller assigns it a `Given`, and the code reads a `Held`."""

    command_line_type: Any = str  # The type that the command line parses the user's words into.

    def __init__(
        self, description: str, *, default: object = None, metavar: str | None = None, flags: Sequence[str] = ()
    ) -> None:
        self.description = description
        self.default = default
        self.metavar = metavar
        self.flags = tuple(flags)
        self.has_own_flags = bool(flags)

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name
        self.flags = self.flags or (f"--{name.replace('_', '-')}",)

    def __get__(self, options: object, owner: type | None = None) -> Held:
        if options is not None:
            return cast(Held, vars(options)[self.name])
        # A dataclass asks the class itself for each field's default.
        if self.default is REQUIRED:
            raise AttributeError(self.name)
        return cast(Held, self.default)

    def __set__(self, options: object, value: Given) -> None:
        is_left_out = value is self.default or (value is None and self.default is not REQUIRED)
        vars(options)[self.name] = self.default if is_left_out else self.convert(value)

    @property
    def flag(self) -> str:
        return self.flags[-1]

    def convert(self, value: Any) -> Any:
        """Returns the value as the code holds it, or raises a `DeploykitError` that says what is wrong with it."""
        return self._validate(value, self.command_line_type)

    def _validate(self, value: object, expected: Any) -> Any:
        from pydantic import TypeAdapter, ValidationError

        try:
            return TypeAdapter(expected).validate_python(value)
        except ValidationError as error:
            raise DeploykitError(f"{self.name}={value!r} is not valid.", f"{error.errors()[0]['msg']}.") from error


@dataclass
class Options:
    """A group of options. A command's options are several groups, joined by inheritance."""

    def __post_init__(self) -> None:
        """Refuses options that contradict each other. An override must call this, so that every group is checked."""


def declared_in(group: type[Options]) -> list[Option[Any, Any]]:
    """Returns a group's own options, and then those that it inherits."""
    return [value for each in group.__mro__ for value in vars(each).values() if isinstance(value, Option)]


def given_in(options: Options, group: type[Options]) -> list[Option[Any, Any]]:
    """Returns those of a group's options that have another value than their default."""
    return [option for option in declared_in(group) if getattr(options, option.name) != option.default]


class Text(Option[str | None, str | None]):
    """A name, or other free text."""


class Switch(Option[Held, Held]):
    """An option that is on or off."""

    command_line_type = bool


class OneOf(Option[Held | str, Held]):
    """A member of an enumeration, or its word."""

    def __init__(self, choices: type[Choice], description: str, **details: Any) -> None:
        super().__init__(description, **details)
        self.command_line_type = choices


class Range(NamedTuple):
    """The numbers that an option accepts."""

    contains: Callable[[float], bool]
    remedy: str


NOT_NEGATIVE = Range(lambda number: number >= 0, "Give 0 or more.")
FINITE = Range(math.isfinite, "Give a number.")
ABOVE_ZERO = Range(lambda number: 0 < number < math.inf, "Give a number above 0.")
BETWEEN_0_AND_1 = Range(lambda number: 0 < number < 1, "Give a value between 0 and 1.")


class Number(Option[Held, Held]):
    """An integer or a float within a range."""

    def __init__(self, kind: type[float], accepted: Range, description: str, **details: Any) -> None:
        super().__init__(description, **details)
        self.command_line_type = kind
        self._accepted = accepted

    def convert(self, value: Any) -> float:
        number: float = super().convert(value)
        if not self._accepted.contains(number):
            raise DeploykitError(f"{self.flag} {number} is out of range.", self._accepted.remedy)
        return number


class RequiredPath(Option[AnyPath, Path]):
    """A path that must be given."""

    command_line_type = Path

    def __init__(self, description: str) -> None:
        super().__init__(description, default=REQUIRED)


class OptionalPath(Option[AnyPath | None, Path | None]):
    """A path that may be left out."""

    command_line_type = Path


class Repeated(Option[Given | Sequence[Given], Sequence[Held]]):
    """An option that can be given several times. Python takes one value or a list."""

    def __init__(self, kind: type[Held], description: str, **details: Any) -> None:
        super().__init__(description, default=(), **details)
        self.command_line_type = list[kind]  # type: ignore[valid-type]

    def convert(self, value: Any) -> tuple[Held, ...]:
        is_single = isinstance(value, str | PathLike)
        return tuple(super().convert([value] if is_single else value))


class ImageSize(Option[int | Sequence[int] | str | None, tuple[int, int] | None]):
    """A height and a width, or one number for both."""

    _forms: Any = int | tuple[int] | tuple[int, int]
    _remedy = "Give pixels, such as 640, or 384x640 for height and width."

    def convert(self, value: Any) -> tuple[int, int]:
        sides = re.split(r"\s*[xX\u00d7*, ]\s*", value.strip()) if isinstance(value, str) else value
        refusal = DeploykitError(f"{self.flag} {value} is not a size.", self._remedy)
        try:
            size = self._validate(sides, self._forms)
        except DeploykitError as error:
            raise refusal from error
        height, width = (size, size) if isinstance(size, int) else (size[0], size[-1])
        if min(height, width) < 1:
            raise refusal
        return height, width


class FrameSize(ImageSize):
    """A width and then a height, as cameras are named."""

    _forms = tuple[int, int]
    _remedy = "Give the width and then the height, such as 1920x1080."


class ChannelValues(Option[float | Sequence[float] | str | None, Sequence[float] | None]):
    """One number for each channel, or one for all of them."""

    def convert(self, value: Any) -> tuple[float, ...]:
        words = value.strip("[]() ").replace(",", " ").split() if isinstance(value, str) else value
        try:
            numbers = self._validate(words, float | tuple[float, ...])
        except DeploykitError as error:
            raise DeploykitError(
                f"{self.flag} {value} is not a list of numbers.", "Write it like 0.485,0.456,0.406."
            ) from error
        return numbers if isinstance(numbers, tuple) else (numbers,)


ImageCount = int | Literal["all"]


class CountOrAll(Option[ImageCount | None, ImageCount | None]):
    """A number of images, or the word `all`."""

    def convert(self, value: Any) -> ImageCount:
        if isinstance(value, str) and value.strip().lower() == "all":
            return "all"
        refusal = DeploykitError(f"{self.flag} {value} is not a count.", "Give a whole number from 1 up, or `all`.")
        try:
            count: int = self._validate(value, int)
        except DeploykitError as error:
            raise refusal from error
        if count < 1:
            raise refusal
        return count
