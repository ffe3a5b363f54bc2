"""Object keypoint similarity (OKS), which is to keypoints what IoU is to boxes (Ronchi and Perona 2017)."""

import numpy as np

from deploykit.core.record import Array

# How far COCO's annotators disagree on each point of a person, as a share of that person's scale.
_NOSE, _EYE, _EAR, _SHOULDER, _ELBOW, _WRIST, _HIP, _KNEE, _ANKLE = (
    np.array([26, 25, 35, 79, 72, 62, 107, 87, 89]) / 1000
)
_COCO_SIGMAS = np.array([_NOSE, *np.repeat([_EYE, _EAR, _SHOULDER, _ELBOW, _WRIST, _HIP, _KNEE, _ANKLE], 2)])
AREA_SHARE_OF_BOX = 0.53  # Where a label gives no area, Ultralytics takes an object to fill this much of its box.


def default_sigmas(count: int) -> Array:
    """Returns COCO's constants for its 17 points. For any other number they are all alike, as in Ultralytics."""
    return _COCO_SIGMAS if count == len(_COCO_SIGMAS) else np.full(count, 1 / count)


def tolerances(areas: Array | float, sigmas: Array) -> Array:
    """Returns the standard deviation, in pixels, of the Gaussian that OKS lays around each true point."""
    return np.asarray(2 * sigmas * np.sqrt(areas) + 1e-6)


def oks(offsets: Array, area: float, sigmas: Array) -> Array:
    """Returns each detection's OKS with one object, from its points' offsets from the true ones in x and y."""
    squared_distances = np.square(offsets).sum(-1) / np.square(tolerances(area, sigmas))
    return np.asarray(np.exp(-squared_distances / 2).mean(-1))
