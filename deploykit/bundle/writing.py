"""Writes a bundle, or after a failed gate the report alone."""

import hashlib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import onnx_ir as ir

from deploykit.bundle import contents, engines
from deploykit.bundle.folder import recover, replace_file, replace_folder, writing
from deploykit.bundle.manifest import FILE_NAME, Artefact, Manifest, Role
from deploykit.bundle.reading import Bundle
from deploykit.core.errors import DeploykitError
from deploykit.core.plan import Plan
from deploykit.core.results import ExportResult
from deploykit.gate.samples import Expected
from deploykit.onnxkit import files

MODEL, REPORT, TRTEXEC, _RESULT = "model.onnx", "report.html", "trtexec.sh", "result.json"


@dataclass(frozen=True)
class Contents:
    deployed: ir.Model
    float_model: ir.Model
    plan: Plan
    samples: Sequence[Expected]
    report: str
    trtexec: str | None
    converted: Mapping[str, bytes]  # The files of a runtime that does not read ONNX.


def require_usable(folder: Path) -> None:
    """Fails before the work is done, if a bundle could not be put there without harm."""
    recover(folder)
    if Path.cwd().is_relative_to(folder.resolve()):
        raise DeploykitError(f"The bundle would replace the current folder, {folder}.", "Give -o a folder of its own.")
    if folder.exists() and not folder.is_dir():
        raise DeploykitError(f"{folder} is a file, and a bundle is a folder.", "Give -o another name.")
    if folder.exists() and any(folder.iterdir()):
        try:
            Bundle.open(folder)
        except DeploykitError as error:
            raise DeploykitError(
                f"{folder} holds files, and is not a bundle that this release wrote. Nothing in it was touched.",
                "Give -o a new or empty folder.",
            ) from error
    with writing(folder):
        folder.parent.mkdir(parents=True, exist_ok=True)


def write_bundle(folder: Path, manifest: Manifest, held: Contents) -> None:
    description, arrays = contents.pack_plan(held.plan)
    entries = [
        (Role.MODEL, MODEL, files.to_bytes(held.deployed)),
        (Role.FLOAT, "float.onnx", files.to_bytes(held.float_model)),
        (Role.PLAN, "plan.json", description),
        (Role.WEIGHTS, "plan.npz", arrays),
        (Role.REPORT, REPORT, held.report.encode()),
        *([(Role.TRTEXEC, TRTEXEC, held.trtexec.encode())] if held.trtexec else []),
        *((Role.CONVERTED, name, data) for name, data in held.converted.items()),
        *(
            (Role.SAMPLE, f"samples/{index:02}.npz", contents.pack_sample(case))
            for index, case in enumerate(held.samples)
        ),
    ]
    artefacts = tuple(
        Artefact(role=role, path=name, sha256=hashlib.sha256(data).hexdigest()) for role, name, data in entries
    )
    listing = manifest.model_copy(update={"artefacts": artefacts}).model_dump_json(indent=1).encode()
    replace_folder(folder, {name: data for _, name, data in entries} | {FILE_NAME: listing}, _written_before(folder))
    with suppress(OSError):  # The report of an earlier failure would now mislead.
        for name in (REPORT, _RESULT):
            (failure_folder(folder) / name).unlink()
        failure_folder(folder).rmdir()


def _written_before(folder: Path) -> list[Path]:
    if not (folder / FILE_NAME).exists():
        return []
    built = [Path(path.name) for pattern in engines.PATTERNS for path in folder.glob(pattern)]
    return built + [Path(artefact.path) for artefact in Bundle.open(folder).manifest.artefacts]


def failure_folder(folder: Path) -> Path:
    return folder.with_name(f"{folder.name}.failed")


def write_failure(result: ExportResult, report: str) -> None:
    replace_file(result.folder / REPORT, report.encode())
    replace_file(result.folder / _RESULT, result.model_dump_json(indent=1).encode())
