"""Times several jobs against each other."""

import time
from collections.abc import Callable, Sequence
from typing import TypeVar

T = TypeVar("T")
# Set by judgement. Other programs only ever slow a run down, so a fast run is the truest.
UNDISTURBED_PERCENTILE = 20


def seconds_taken(job: Callable[..., object], *arguments: object) -> float:
    start = time.perf_counter()
    job(*arguments)
    return time.perf_counter() - start


def take_turns(
    measurements: Sequence[Callable[[], T]], *, seconds: float, fewest: int, calls_in_a_turn: int = 1
) -> list[list[T]]:
    """Calls each measurement at least `fewest` times, until `seconds` have passed, and returns the results of each.

    The measurements take turns, so that heat and other programs slow all of them alike.
    """
    results: list[list[T]] = [[] for _ in measurements]
    deadline = time.perf_counter() + seconds
    while len(results[0]) < fewest or time.perf_counter() < deadline:
        for measure, own_results in zip(measurements, results, strict=True):
            own_results += [measure() for _ in range(calls_in_a_turn)]
    return results
