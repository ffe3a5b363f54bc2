"""What a user can ask of quantization."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class QuantizationConfig:
    fp16_pconv: bool = False  # Every PConv stays in float.
    head_only: bool = False  # Only the convolutions of the head may be INT8.
    share: float | None = None  # At least this share of the quantizable work is INT8. If it is None, cost decides.
    keep_float: Sequence[str] = ()  # The modules that match one of these patterns stay in float.
