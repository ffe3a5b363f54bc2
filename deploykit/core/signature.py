"""The two ends of a model: what goes in, and what each piece of the output means."""

from deploykit.core.options import Resize, TaskName
from deploykit.core.record import Array, Record, Tensors


class Preprocessing(Record):
    """`(pixel / 255 - mean) / std`, with `mean` and `std` in the model's own channel order."""

    resize: Resize = Resize.STRETCH
    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (1.0,)
    bgr: bool = False
    crop_fraction: float = 1.0  # The share of the image that `crop` keeps.

    def __str__(self) -> str:
        mean, std = (",".join(f"{value:g}" for value in values) for values in (self.mean, self.std))
        return f"{self.resize}, {'BGR' if self.bgr else 'RGB'}, mean {mean}, std {std}"


class Port(Record):
    name: str
    shape: tuple[int, ...]  # For a dynamic model, the shape that it was calibrated and checked at.
    dtype: str = "float32"


class Part(Record):
    """A stretch of one output that has one meaning, and so one range."""

    name: str
    output: str
    axis: int = 0
    start: int = 0
    stop: int | None = None

    def of(self, outputs: Tensors) -> Array:
        whole = outputs[self.output]
        return whole[(slice(None),) * self.axis + (slice(self.start, self.stop),)] if whole.ndim else whole


class Signature(Record):
    task: TaskName
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    parts: tuple[Part, ...]
    preprocessing: Preprocessing | None = None
    names: tuple[str, ...] = ()
    stride: int = 1
    dynamic: bool = False

    @property
    def takes_images(self) -> bool:
        shape = self.inputs[0].shape
        return len(self.inputs) == 1 and len(shape) == 4 and shape[1] in (1, 3)

    def part(self, name: str) -> Part | None:
        return next((part for part in self.parts if part.name == name), None)
