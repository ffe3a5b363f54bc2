"""A model's inputs and outputs: how images become inputs, and what each part of an output means.

The descriptions of the fields go into docs/signature.schema.json, for programs in other languages.
"""

import math
from collections.abc import Mapping

from pydantic import Field

from deploykit.core.choices import Background, BoxFormat, Interpolation, Resize
from deploykit.core.record import Array, Record, Tensors

SMALLEST_SIDE = 32  # The least height or width of a dynamic image input. It is the coarsest stride of most networks.
YOLO_IOU = 0.7  # This is the threshold for NMS in Ultralytics' validator.


class Preprocessing(Record):
    """How an image becomes an input: it is resized, and then each value is `(pixel / 255 - mean) / std`.

    `mean` and `std` are in the model's own channel order.
    """

    resize: Resize = Resize.STRETCH
    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (1.0,)
    bgr: bool = False
    crop_fraction: float = Field(default=1.0, description="The share of the image that `crop` and `squash` keep.")
    interpolation: Interpolation = Interpolation.OPENCV

    def __str__(self) -> str:
        mean, std = (",".join(f"{value:g}" for value in values) for values in (self.mean, self.std))
        resize = str(self.resize)
        if self.resize in (Resize.CROP, Resize.SQUASH) and self.crop_fraction != 1:
            resize += f" to {self.crop_fraction:g} of the image"
        if self.interpolation is not Interpolation.OPENCV:
            resize += f", antialiased {self.interpolation}"
        return f"{resize}, {'BGR' if self.bgr else 'RGB'}, mean {mean}, std {std}"


class TensorSpec(Record):
    """The name, shape and type of one of a model's inputs or outputs."""

    name: str
    shape: tuple[int, ...] = Field(description="For a dynamic model, the shape that it was calibrated and checked at.")
    dtype: str = Field(
        default="float32",
        description="The name that numpy has for it. An image is NCHW, except that one of uint8 is NHWC.",
    )
    dynamic_axes: tuple[int, ...] = ()
    smallest_side: int | None = Field(
        default=None, description="The least height or width of a dynamic image, if the graph has a limit."
    )

    @property
    def takes_frames(self) -> bool:
        """Whether it reads bytes as a camera gives them, with the channels last."""
        return self.dtype == "uint8" and len(self.shape) == 4 and self.shape[3] in (1, 3)

    @property
    def is_image(self) -> bool:
        return self.takes_frames or (len(self.shape) == 4 and self.shape[1] in (1, 3))

    @property
    def size(self) -> tuple[int, int]:
        """An image's height and width."""
        return (self.shape[1], self.shape[2]) if self.takes_frames else (self.shape[2], self.shape[3])

    @property
    def channels(self) -> int:
        return self.shape[3 if self.takes_frames else 1]

    def grown(self, stride: int) -> "TensorSpec":
        """Returns the spec with another size on each dynamic axis.

        The batch grows by one. The height grows by one stride and the width by two, so that the two differ.
        """
        stride = math.lcm(stride, SMALLEST_SIDE)
        height_axis = 1 if self.takes_frames else 2
        sizes = {}
        for axis in self.dynamic_axes:
            strides = axis - height_axis + 1 if axis else 0
            sizes[axis] = self.shape[axis] + max(strides * stride, 1)
        return self.resized(sizes)

    def resized(self, sizes: Mapping[int, int]) -> "TensorSpec":
        """Returns the spec with these sizes, on those of the axes that are dynamic."""
        shape = (sizes.get(axis, size) if axis in self.dynamic_axes else size for axis, size in enumerate(self.shape))
        return self.model_copy(update={"shape": tuple(shape)})


class Part(Record):
    """A stretch of one output that has one meaning, and so one range."""

    name: str
    output: str
    axis: int = Field(
        default=0,
        description="The part runs along this axis, from `start` up to `stop`. With no `stop`, it runs to the end.",
    )
    start: int = 0
    stop: int | None = None
    discrete: bool = Field(
        default=False, description="Its values name classes or places, so they are equal or not, and never close."
    )

    def of(self, outputs: Tensors) -> Array:
        """Returns this part's values within a model's outputs."""
        whole = outputs[self.output]
        if not whole.ndim:
            return whole
        earlier_axes = (slice(None),) * self.axis
        return whole[(*earlier_axes, slice(self.start, self.stop))]


class Head(Record):
    """How a detector writes its candidate boxes, and what must still be done to them."""

    box_format: BoxFormat = BoxFormat.CXCYWH
    strides: tuple[int, ...] = Field(
        default=(), description="These are the levels of the feature pyramid, which `grid` boxes need."
    )
    background: Background = Background.NONE
    nms_iou: float | None = Field(default=YOLO_IOU, description="This is None if the head gives no duplicates.")
    reorders: bool = Field(
        default=False, description="The graph picks and ranks the candidates, so rounding can change their order."
    )

    def __str__(self) -> str:
        nms = f"NMS at IoU {self.nms_iou:g}" if self.nms_iou else "no NMS"
        return f"--box-format {self.box_format}, --background {self.background}, {nms}"


class FrameResize(Record):
    """Where a graph that takes whole frames puts each one, in the pixels that its network reads."""

    size: tuple[int, int] = Field(description="The height and the width that the network reads, with any border.")
    left: int = Field(description="This and the next three give the rectangle that the frame is resized into.")
    top: int
    width: int
    height: int


class Signature(Record):
    """All that is needed to feed a model and to decode its outputs."""

    task: str = Field(description="The name of a registered task.")
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    parts: tuple[Part, ...]
    preprocessing: Preprocessing | None = Field(
        default=None, description="What the caller does to an image. For bytes, it only resizes."
    )
    names: tuple[str, ...] = Field(default=(), description="The names of the classes.")
    stride: int = Field(default=1, description="The height and the width must be multiples of this.")
    keypoints: tuple[int, int] | None = Field(
        default=None, description="How many a detection has, and the numbers in each."
    )
    head: Head | None = Field(default=None, description="A detector has none if it follows Ultralytics' conventions.")
    within_graph: Preprocessing | None = Field(
        default=None, description="What a graph that takes frames does to them itself."
    )
    frame: FrameResize | None = Field(default=None, description="It is set if the graph also resizes them.")
    top_k: int | None = Field(default=None, description="The graph picks this many candidates, which still need NMS.")

    @property
    def takes_images(self) -> bool:
        return len(self.inputs) == 1 and self.inputs[0].is_image

    @property
    def network_size(self) -> tuple[int, int]:
        """The height and the width of the image that the network reads. The outputs' positions are in its pixels."""
        return self.frame.size if self.frame else self.inputs[0].size

    def part(self, name: str) -> Part | None:
        return next((part for part in self.parts if part.name == name), None)
