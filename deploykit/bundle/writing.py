"""Writes a bundle, or after a failed gate the report alone."""

import hashlib
import json
from collections.abc import Sequence
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path

from deploykit.bundle import contents
from deploykit.bundle.manifest import FILE_NAME, FORMAT, Artefact, Manifest, Role, sha256
from deploykit.bundle.reading import Bundle
from deploykit.core.atomic import recover, replace_file, replace_folder, reporting_write_errors
from deploykit.core.errors import DeploykitError
from deploykit.onnxkit import files
from deploykit.onnxkit.files import MODEL_FILE
from deploykit.passes.runner import Outcome
from deploykit.passes.stage import Job
from deploykit.results import ExportResult
from deploykit.targets.registry import built_files

_REPORT = "report.html"
_RESULT = "result.json"


def require_usable(folder: Path) -> None:
    """Raises if a bundle could not be put in this folder without harm. It is asked before any work is done."""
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
    with reporting_write_errors(folder):
        folder.parent.mkdir(parents=True, exist_ok=True)


def write_bundle(result: ExportResult, report: str, source: Path | None, job: Job, outcome: Outcome) -> None:
    """Replaces the bundle in `result.folder`. `source` is the file that the model came from, if any."""
    folder, state = result.folder, outcome.state
    plan_json, plan_arrays = contents.pack_plan(state.plan)
    entries = [
        (Role.MODEL, MODEL_FILE, files.to_bytes(state.exported_model)),
        (Role.FLOAT, "float.onnx", files.to_bytes(state.float_model)),
        (Role.PLAN, "plan.json", plan_json),
        (Role.WEIGHTS, "plan.npz", plan_arrays),
        (Role.REPORT, _REPORT, report.encode()),
    ]
    if state.unpruned_model is not None:
        entries.append((Role.UNPRUNED, "unpruned.onnx", files.to_bytes(state.unpruned_model)))
    entries += [(Role.CONVERTED, name, content) for name, content in state.converted.items()]
    for index, sample in enumerate(outcome.judgement.samples):
        entries.append((Role.SAMPLE, f"samples/{index:02}.npz", contents.pack_sample(sample)))
    artefacts = [
        Artefact(role=role, path=name, sha256=hashlib.sha256(content).hexdigest()) for role, name, content in entries
    ]
    manifest = _manifest(result, source, job, outcome, artefacts)
    new_files = {name: content for _, name, content in entries}
    new_files[FILE_NAME] = manifest.model_dump_json(indent=1).encode()
    replace_folder(folder, new_files, _written_before(folder))
    with suppress(OSError):  # The report of an earlier failure would now mislead.
        for name in (_REPORT, _RESULT):
            (failure_folder(folder) / name).unlink()
        failure_folder(folder).rmdir()


def _manifest(
    result: ExportResult, source: Path | None, job: Job, outcome: Outcome, artefacts: Sequence[Artefact]
) -> Manifest:
    # A bundle travels, so it holds no path of the machine that it was exported on.
    portable = result.model_copy(update={"folder": Path(result.folder.name)})
    return Manifest(
        format=FORMAT,
        deploykit=version("deploykit"),
        source=result.source,
        source_sha256=sha256(source) if source else "",
        target=job.target.name,
        precision=job.policy.precision,
        signature=job.task.signature,
        pconvs=outcome.state.rewrites.blocks,
        pruned=job.policy.pruned,
        conf=job.task.conf,
        max_drop=job.policy.max_drop,
        min_score=job.policy.min_score,
        scores=tuple(scores.pair for scores in outcome.judgement.exported.scores),
        deviations=outcome.judgement.deviations(),
        calibrated_on=outcome.state.calibrated_on,
        artefacts=tuple(artefacts),
        result=json.loads(portable.model_dump_json(exclude={"next_step"})),
    )


def _written_before(folder: Path) -> list[Path]:
    """Returns the files in the folder that deploykit wrote, as paths from it."""
    if not (folder / FILE_NAME).exists():
        return []
    engines = [Path(path.name) for path in built_files(folder)]
    return engines + [Path(artefact.path) for artefact in Bundle.open(folder).manifest.artefacts]


def failure_folder(folder: Path) -> Path:
    return folder.with_name(f"{folder.name}.failed")


def write_failure(result: ExportResult, report: str) -> None:
    replace_file(result.folder / _REPORT, report.encode())
    replace_file(result.folder / _RESULT, result.model_dump_json(indent=1).encode())
