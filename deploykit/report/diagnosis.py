"""What `doctor` found. It stands apart from `wording`, which needs the very packages that may be broken."""

from collections.abc import Iterator

from deploykit.core.results import Diagnosis


def rows(result: Diagnosis) -> Iterator[tuple[str, str]]:
    for finding in result.findings:
        yield finding.topic, finding.state
        if finding.fix:
            yield "Fix" if finding.blocks else "", finding.fix
