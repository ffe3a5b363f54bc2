"""Holds the decoded results of two models to each other. It needs no labels."""

import math
from collections.abc import Callable, Iterable, Iterator

from deploykit.gate import limits
from deploykit.gate.chance import most_events
from deploykit.gate.checks import Reading, closest_to_failing
from deploykit.gate.policy import Policy
from deploykit.tasks.base import Task
from deploykit.tasks.measures import Measure, Share


def readings(measures: Iterable[Measure], task: Task, policy: Policy) -> list[Reading]:
    found: list[Reading] = []
    for measure in measures:
        usual = limits.LIMITS[measure.id]
        limit = usual * policy.widening(task.signature.task)
        if isinstance(measure, Share):
            found += share_readings(measure, limit, usual, task.class_name)
        else:
            limit *= 1 + limits.FEW_CASES / math.sqrt(measure.cases or 1)
            found.append(Reading(measure.id, measure.name, measure.value, limit, measure.cases))
    return closest_to_failing(found)


def share_readings(share: Share, rate: float, usual_rate: float, class_name: Callable[[int], str]) -> list[Reading]:
    """Tests the whole against `rate`. Each class is tested against a multiple of `usual_rate`, whatever the budget."""
    cases = share.cases.total()
    limit = most_events(cases, rate, limits.SHARE_SIGNIFICANCE) / (cases or 1)
    whole = Reading(share.id, share.name, share.value, limit, cases)
    # Where the cases are too few for any outcome to fail, there is no check.
    testable = [whole] if limit < 1 else []
    return testable + closest_to_failing(_by_class(share, usual_rate, class_name))


def _by_class(share: Share, usual_rate: float, class_name: Callable[[int], str]) -> Iterator[Reading]:
    rate = max(limits.CLASS_FACTOR * usual_rate, limits.LEAST_CLASS_CHANGE)
    significance = limits.CLASS_SIGNIFICANCE / (len(share.cases) or 1)
    allowed = {cases: most_events(cases, rate, significance) for cases in set(share.cases.values())}
    for label, cases in share.cases.items():
        if allowed[cases] < cases:
            name = f"{share.name}, for {class_name(label)},"
            yield Reading(f"{share.id}_in_class", name, share.events[label] / cases, allowed[cases] / cases, cases)
