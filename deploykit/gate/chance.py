"""What chance alone explains."""

import numpy as np

_MOST_CASES = 10**5  # With more, the spread is too small a share to matter, and the table would be large.


def most_events(cases: int, rate: float, significance: float) -> float:
    """Returns the most events among `cases` that a one-sided exact binomial test accepts at this `rate`."""
    if rate >= 1:
        return cases
    if cases > _MOST_CASES:
        return most_events(_MOST_CASES, rate, significance) * cases / _MOST_CASES
    events = np.arange(1, cases + 1)
    ratios = np.log((cases - events + 1) / events * rate / (1 - rate))
    chance_of_exactly = np.exp(cases * np.log1p(-rate) + ratios.cumsum())
    chance_of_at_least = chance_of_exactly[::-1].cumsum()[::-1]
    return int(np.count_nonzero(chance_of_at_least >= significance))
