"""Efficient blocks, and networks made of them, in their training-time form.

None has a `fuse` method: `deploykit export` merges the branches in the traced graph.
"""

from deploykit.models.detector import DefectDetector
from deploykit.models.ghostone import GhostOneBottleneck, GhostOneModule
from deploykit.models.mobileone import MobileOne, MobileOneBlock
from deploykit.models.partial import BottleneckPartial, C3k2Partial, PartialConv
from deploykit.models.pfld import PFLDGhostOne

__all__ = [
    "BottleneckPartial",
    "C3k2Partial",
    "DefectDetector",
    "GhostOneBottleneck",
    "GhostOneModule",
    "MobileOne",
    "MobileOneBlock",
    "PFLDGhostOne",
    "PartialConv",
]
