"""The largest inputs that are accepted. Each is far beyond an edge model, and is checked before any work on it."""

from deploykit.core.errors import DeploykitError

CHECKPOINT_BYTES = 8 * 2**30  # An optimizer's state can make a checkpoint four times the size of its weights.
WEIGHT_BYTES = 2**31 - 2**26  # An ONNX graph is one protobuf message, which ends at 2 GiB.
IMAGE_PIXELS = 2**30  # This is OpenCV's own limit.
IMAGE_FILE_BYTES = 2**29  # This and the rest are set by judgement.
LABEL_FILE_BYTES = 2**29  # COCO's own file for its train split just fits.
INPUT_VALUES = 2**28  # That is a batch of 16 images of 2304 px.
GRAPH_NODES = 100_000


def require_at_most(limit: int, amount: int, what: str, remedy: str) -> None:
    if amount > limit:
        raise DeploykitError(f"{what} is {amount:,}, and the limit is {limit:,}.", remedy)
