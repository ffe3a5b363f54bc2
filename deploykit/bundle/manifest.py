"""`manifest.json`. Every bundle that a release has written must open in all later ones."""

import hashlib
from pathlib import Path

from deploykit.core.options import Choice
from deploykit.core.record import Record
from deploykit.core.results import ExportResult
from deploykit.core.signature import Signature

FORMAT = 3  # Each earlier format is the same, without some of the fields that have defaults.
FILE_NAME = "manifest.json"


class Role(Choice):
    MODEL = "model"
    FLOAT = "float"
    PLAN = "plan"
    WEIGHTS = "weights"
    SAMPLE = "sample"
    REPORT = "report"
    TRTEXEC = "trtexec"
    CONVERTED = "converted"


def sha256(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(2**20):
            digest.update(block)
    return digest.hexdigest()


class Artefact(Record):
    role: Role
    path: str  # From the bundle's folder, with forward slashes.
    sha256: str


class Versioned(Record):
    """The part that every format shares."""

    format: int
    deploykit: str


class Manifest(Versioned):
    source_sha256: str
    signature: Signature
    conf: float
    max_drop: float | None
    min_score: float | None = None
    deviations: dict[str, list[float]] | None = None  # Of an FP16 or INT8 model from the reference, on the samples.
    calibrated_on: tuple[str, ...] = ()  # The fingerprints of the images that must never judge it.
    result: ExportResult
    artefacts: tuple[Artefact, ...] = ()
