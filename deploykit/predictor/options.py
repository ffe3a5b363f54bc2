"""The options of a predictor."""

from dataclasses import dataclass
from typing import Any

from deploykit.core.options import BETWEEN_0_AND_1, AnyPath, Number, Option
from deploykit.targets.options import RuntimeOptions
from deploykit.tasks.options import CONF


class FramesFrom(Option[AnyPath | int, AnyPath | int]):
    """A source of frames. It is kept as it is given, since `Path` would damage an address."""

    def convert(self, value: Any) -> Any:
        return value


@dataclass(kw_only=True)
class PredictorOptions(RuntimeOptions):
    """What to run a bundle on, and how to decode its outputs."""

    conf: Number[float | None] = CONF
    iou: Number[float | None] = Number(
        float, BETWEEN_0_AND_1, "The IoU above which NMS drops a box. [default: 0.7, or 0.45 for an SSD]", metavar="X"
    )
