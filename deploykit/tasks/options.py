"""The options that say how outputs are decoded."""

from deploykit.core.options import BETWEEN_0_AND_1, Number

DEFAULT_CONF = 0.25  # This is the default of Ultralytics' predictor.

CONF: Number[float | None] = Number(
    float,
    BETWEEN_0_AND_1,
    f"The lowest score at which you use a detection. [default: the bundle's, or {DEFAULT_CONF}]",
    metavar="P",
)
