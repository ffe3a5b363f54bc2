"""The words that options and files choose from. It imports nothing heavy, so that `--help` is quick."""

from enum import Enum


class Choice(str, Enum):
    """An enumeration whose members print as the words that a user types."""

    def __str__(self) -> str:
        return str(self.value)


class Precision(Choice):
    """The number formats, from the highest precision to the lowest."""

    FP32 = "fp32"
    FP16 = "fp16"
    INT8 = "int8"


class PConvForm(Choice):
    """The equal ways to write a partial convolution. docs/rewrites.md describes each."""

    AUTO = "auto"
    SLICED = "sliced"
    GROUPED = "grouped"
    DENSE = "dense"
    FOLDED = "folded"


class Resize(Choice):
    """How an image is brought to the size of the model's input."""

    LETTERBOX = "letterbox"
    PAD = "pad"  # A letterbox whose border is all on the right or at the bottom, as in YOLOX.
    STRETCH = "stretch"
    CROP = "crop"
    SQUASH = "squash"  # As timm names it: stretched a little past the input's size, and then cropped.


class ResizeForm(Choice):
    """How a graph spells the bilinear resizing of a frame. All give the same values, but not equally fast."""

    RESIZE = "resize"  # The whole frame becomes floats, for a Resize.
    GATHER_PIXELS = "gather pixels"  # The bytes that are needed are gathered first.
    GATHER_ROWS = "gather rows"  # The same, for a runtime that is slow to copy single pixels.


class Interpolation(Choice):
    """OpenCV's bilinear filter does not antialias. The others are Pillow's, which do, as in torchvision and timm."""

    OPENCV = "opencv"
    BILINEAR = "bilinear"
    BICUBIC = "bicubic"


class BoxFormat(Choice):
    """How a detector writes a box. It is in the input's pixels, or in fractions of the input if the name ends in n."""

    XYXY = "xyxy"
    XYXYN = "xyxyn"
    YXYX = "yxyx"
    YXYXN = "yxyxn"
    CXCYWH = "cxcywh"  # The centre and the size.
    CXCYWHN = "cxcywhn"
    XYWH = "xywh"  # The top left corner and the size, as in COCO's labels.
    XYWHN = "xywhn"
    GRID = "grid"  # The centre's offset from its cell and the logarithm of the size, both in cells, as in YOLOX.

    @property
    def is_normalized(self) -> bool:
        return self.endswith("n")


class Background(Choice):
    """Where a detector's class for "no object" lies among its scores. With one, logits go through a softmax."""

    FIRST = "first"
    LAST = "last"
    NONE = "none"


class TaskName(Choice):
    """The names of the built-in tasks. A task is identified by a plain string, so a new one need not be listed here."""

    DETECT = "detect"
    SEGMENT = "segment"
    POSE = "pose"
    OBB = "obb"
    CLASSIFY = "classify"
    SEMANTIC = "semantic"
    LANDMARKS = "landmarks"
    TENSORS = "tensors"
