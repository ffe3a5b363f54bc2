"""Draws augmented batches of `train` images. The teacher labels them, so any change to an image is a new example."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from enum import IntEnum
from functools import partial
from itertools import islice

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from deploykit.core.parallel import ordered_map
from deploykit.core.record import Array
from deploykit.data.batches import ImageSet
from deploykit.passes.prune.recovery.network import TorchTensors

# These are set by judgement. They are mild, so that a student's capacity goes to images like the real ones.
# No image is turned upside down: on such faces a landmark model's errors swamp those on real ones.
_UNMOVED_SHARE = 0.4  # This share of the images is not zoomed or shifted.
_BLENDED_SHARE = 0.3
_MOST_ZOOM = 0.35  # It is a logarithm, as is the next.
_MOST_STRETCH = 0.15
_MOST_SHIFT = 0.35  # In halves of a side.
_MOST_BRIGHTENING = 0.2
_DRAWS_PER_IMAGE = 16  # Only as many files are read as a batch needs. The others stand in for unreadable ones.


class Purpose(IntEnum):
    """Each purpose has its own stream of batches, so that drawing more for one never changes another's."""

    SALIENCY = 0
    REFIT = 1
    MEASURING = 2
    STATISTICS = 3
    DISTILLATION = 4


@dataclass(frozen=True)
class TrainingImages:
    """Each batch depends only on the seed and on its own number, so a run can be taken up again at any step."""

    images: ImageSet
    seed: int
    device: torch.device

    def count_for(self, pixels: int, *, fewest: int, most: int) -> int:
        """Returns the number of images that have about so many pixels, so that work and memory suit any input size."""
        height, width = self.images.signature.network_size
        return min(max(round(pixels / (height * width)), fewest), most)

    def folds(self, count: int) -> list["TrainingImages"]:
        """Deals the images into sets that share none, unless there are fewer images than sets."""
        files = self.images.files
        return [replace(self, images=replace(self.images, files=files[fold::count] or files)) for fold in range(count)]

    def batches(self, purpose: Purpose, numbers: Iterable[int], size: int) -> Iterator[TorchTensors]:
        """Yields the batches with these numbers. Their size is rounded up to a multiple of the graph's own."""
        spec = self.images.signature.inputs[0]
        for values, rng in ordered_map(partial(self._read, purpose, size), numbers):
            images = torch.from_numpy(values).to(self.device)
            if spec.takes_frames:
                frames = _augmented(images.permute(0, 3, 1, 2).float(), rng)
                yield {spec.name: frames.permute(0, 2, 3, 1).round().to(torch.uint8)}
            else:
                yield {spec.name: _augmented(images, rng).contiguous(memory_format=torch.channels_last)}

    def batch(self, purpose: Purpose, number: int, size: int) -> TorchTensors:
        (only,) = self.batches(purpose, [number], size)
        return only

    def _read(self, purpose: Purpose, size: int, number: int) -> tuple[Array, np.random.Generator]:
        rng = np.random.default_rng([self.seed, purpose, number])
        files = self.images.files
        # The images take turns, so that a few batches show as many different ones as they can.
        order = np.random.default_rng([self.seed, purpose]).permutation(len(files))
        drawn = [files[index] for index in order.take(number * size + np.arange(_DRAWS_PER_IMAGE * size), mode="wrap")]
        batches = islice(replace(self.images, files=drawn), math.ceil(size / self.images.batch_size))
        name = self.images.signature.inputs[0].name
        return np.concatenate([batch.feeds[name] for batch in batches]), rng


def _augmented(images: Tensor, rng: np.random.Generator) -> Tensor:
    """Mirrors, zooms, shifts, blends and brightens channels-first images, whatever their normalization."""
    count = len(images)

    def within(most: float) -> Array:
        return rng.uniform(-most, most, count)

    def chance(share: float) -> Array:
        return rng.random(count) < share

    def as_tensor(array: Array) -> Tensor:
        return torch.tensor(array, dtype=images.dtype, device=images.device)

    is_moved = ~chance(_UNMOVED_SHARE)
    zoom = np.exp(within(_MOST_ZOOM) * is_moved)
    matrices = np.zeros((count, 2, 3))
    matrices[:, 0, 0] = zoom * np.where(chance(0.5), -1, 1)
    matrices[:, 1, 1] = zoom * np.exp(within(_MOST_STRETCH) * is_moved)
    matrices[:, 0, 2] = within(_MOST_SHIFT) * is_moved
    matrices[:, 1, 2] = within(_MOST_SHIFT) * is_moved
    grid = functional.affine_grid(as_tensor(matrices), list(images.shape), align_corners=False)
    moved = functional.grid_sample(images, grid, padding_mode="reflection", align_corners=False)

    # Blending two images, as mixup does, keeps a student from learning a few images by heart (Beyer et al. 2022).
    share_of_other = rng.uniform(0, 0.5, count) * chance(_BLENDED_SHARE)
    blended = moved.lerp(moved.roll(1, 0), as_tensor(share_of_other).reshape(-1, 1, 1, 1))

    darkest = images.amin((0, 2, 3), keepdim=True)
    gain = as_tensor(1 + within(_MOST_BRIGHTENING)).reshape(-1, 1, 1, 1)
    return (darkest + gain * (blended - darkest)).minimum(images.amax((0, 2, 3), keepdim=True))
