"""The schema of `manifest.json`. Every bundle that a release has written must open in all later ones."""

import hashlib
from pathlib import Path
from typing import Any

from pydantic import Field

from deploykit.core.choices import Choice, Precision
from deploykit.core.pconv import PConvBlock
from deploykit.core.record import Record
from deploykit.core.signature import Signature
from deploykit.gate.results import ScorePair

FORMAT = 7  # `migrations.py` brings each earlier format up to this one.
FILE_NAME = "manifest.json"


class Role(Choice):
    """What a file of the bundle is for."""

    MODEL = "model"
    FLOAT = "float"
    UNPRUNED = "unpruned"
    PLAN = "plan"
    WEIGHTS = "weights"
    SAMPLE = "sample"
    REPORT = "report"
    CONVERTED = "converted"


def sha256(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(2**20):
            digest.update(block)
    return digest.hexdigest()


class Artefact(Record):
    role: Role
    path: str  # It starts at the bundle's folder, and has forward slashes.
    sha256: str


class Versioned(Record):
    """The part that every format shares."""

    format: int
    deploykit: str


class Manifest(Versioned):
    """All that a later command needs to know about an export. A change here is a new format, with a migration."""

    source: str  # The name of the checkpoint, the ONNX file or the module.
    source_sha256: str  # It is empty for a module in memory.
    target: str
    precision: Precision
    signature: Signature
    pconvs: tuple[PConvBlock, ...]
    # If this is set, float.onnx is pruned and the samples hold its outputs. unpruned.onnx then stands for the model.
    pruned: bool = False
    conf: float
    max_drop: float | None
    min_score: float | None = None
    scores: tuple[ScorePair, ...]  # The main one is first. There are none if nothing scored the export.
    deviations: dict[str, list[float]] | None = None  # How far FP16 or INT8 was from the reference, on the samples.
    calibrated_on: tuple[str, ...] = ()  # The fingerprints of the images that must never judge it.
    artefacts: tuple[Artefact, ...] = ()
    # What `export --json` printed, for people and their scripts. deploykit never reads it, so it is free to change.
    result: dict[str, Any] = Field(default_factory=dict)

    @property
    def own_metric(self) -> ScorePair | None:
        """The scores that the user's own function gave, if it judged the export. Its code is never stored."""
        return next((pair for pair in self.scores if pair.is_own_metric), None)
