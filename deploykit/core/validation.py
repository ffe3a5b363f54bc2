"""Turns the keywords of a Python call into options."""

from collections.abc import Mapping
from dataclasses import fields
from os import PathLike
from typing import Any, TypeVar

from pydantic import TypeAdapter, ValidationError

from deploykit.core.errors import DeploykitError

T = TypeVar("T")
_REPEATABLE = ("code", "keep_float", "mean", "std")


def validated(options: type[T], keywords: Mapping[str, Any]) -> T:
    names = [field.name for field in fields(options)]  # type: ignore[arg-type]
    if unknown := keywords.keys() - names:
        raise DeploykitError(f"There is no option called {min(unknown)}.", f"Choose from: {', '.join(names)}.")
    single = (str, PathLike, int, float)
    given = {
        name: [value] if name in _REPEATABLE and isinstance(value, single) else value
        for name, value in keywords.items()
    }
    try:
        return TypeAdapter(options).validate_python(given)
    except ValidationError as error:
        first = error.errors()[0]
        raise DeploykitError(f"{first['loc'][0]}={first['input']!r} is not valid.", f"{first['msg']}.") from error
