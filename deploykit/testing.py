"""The parity gate, as one line in a pytest suite."""

from os import PathLike
from typing import Any

import deploykit
from deploykit.core.results import CheckResult
from deploykit.report import wording


def assert_parity(first: "deploykit.Model", second: str | PathLike[str] | None = None, **options: Any) -> CheckResult:
    """Takes what `deploykit.check` takes, and fails with the gate's own summary."""
    __tracebackhide__ = True
    result = deploykit.check(first, second, **options)
    if not result.parity.passed:
        raise AssertionError("\n".join([result.subject, *map(": ".join, wording.parity_rows(result.parity))]))
    return result
