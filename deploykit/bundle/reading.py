"""Opens a bundle. Every file is checked against its hash before it is used."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import onnx_ir as ir
from pydantic import ValidationError

from deploykit.bundle import contents
from deploykit.bundle.manifest import FILE_NAME, FORMAT, Artefact, Manifest, Role, Versioned, sha256
from deploykit.bundle.migrations import migrate_manifest
from deploykit.core.atomic import recover
from deploykit.core.errors import DeploykitError
from deploykit.core.plan import Plan
from deploykit.gate.samples import Expected
from deploykit.onnxkit import files
from deploykit.targets.base import Target
from deploykit.targets.registry import target_named

_COPY_AGAIN = "Copy the whole bundle again, or export it again."


@dataclass(frozen=True)
class Bundle:
    """The folder that an export wrote, in any released format."""

    folder: Path
    manifest: Manifest
    _verified_paths: set[str] = field(default_factory=set, compare=False)

    @classmethod
    def open(cls, folder: Path) -> "Bundle":
        """Reads the manifest. If an export was killed while replacing the bundle, the earlier one is put back."""
        recover(folder)
        file = folder / FILE_NAME
        if not file.is_file():
            cause = (
                f"{folder} is not a bundle: it has no {FILE_NAME}." if folder.exists() else f"{folder} does not exist."
            )
            raise DeploykitError(cause, "Give the folder that `deploykit export` wrote.")
        content = file.read_bytes()
        try:
            header = Versioned.model_validate_json(content)
            if header.format > FORMAT:
                raise DeploykitError(
                    f"{folder} was written by deploykit {header.deploykit}, in a newer format.",
                    "Upgrade deploykit here.",
                )
            return cls(folder, Manifest.model_validate(migrate_manifest(json.loads(content), header.format)))
        except (ValidationError, KeyError, TypeError) as error:  # A migration raises the last two.
            detail = error.errors()[0]["msg"] if isinstance(error, ValidationError) else "A field is missing"
            raise DeploykitError(f"{file} is damaged, or is not deploykit's: {detail}.", _COPY_AGAIN) from error

    def _checked(self, artefact: Artefact) -> Path:
        path = self.folder / artefact.path
        if not path.resolve().is_relative_to(self.folder.resolve()):
            raise DeploykitError(f"The manifest names {artefact.path}, which lies outside the bundle.", _COPY_AGAIN)
        if not path.is_file():
            raise DeploykitError(f"{path} is missing from the bundle.", _COPY_AGAIN)
        if artefact.path not in self._verified_paths and sha256(path) != artefact.sha256:
            raise DeploykitError(f"{path} has changed since the export: its hash differs.", _COPY_AGAIN)
        self._verified_paths.add(artefact.path)
        return path

    def _paths(self, role: Role) -> list[Path]:
        paths = [self._checked(artefact) for artefact in self.manifest.artefacts if artefact.role is role]
        if not paths:
            raise DeploykitError(f"The manifest in {self.folder} lists no {role} file.", _COPY_AGAIN)
        return paths

    def verify(self) -> None:
        """Raises unless every file of the bundle is there and unchanged."""
        for artefact in self.manifest.artefacts:
            self._checked(artefact)

    def read(self, role: Role) -> bytes:
        return self._paths(role)[0].read_bytes()

    def exported_model(self) -> ir.Model:
        return files.load(self._paths(Role.MODEL)[0])

    def float_model(self) -> ir.Model:
        return files.load(self._paths(Role.FLOAT)[0])

    def unpruned_model(self) -> ir.Model:
        """Returns the graph from before the pruning, which only a pruned bundle has."""
        return files.load(self._paths(Role.UNPRUNED)[0])

    @property
    def target(self) -> Target:
        return target_named(self.manifest.target)

    def converted(self) -> dict[str, bytes]:
        artefacts = (artefact for artefact in self.manifest.artefacts if artefact.role is Role.CONVERTED)
        return {artefact.path: self._checked(artefact).read_bytes() for artefact in artefacts}

    def plan(self) -> Plan:
        return contents.unpack_plan(self._paths(Role.PLAN)[0], self._paths(Role.WEIGHTS)[0], self.manifest.format)

    def samples(self) -> Iterator[Expected]:
        return map(contents.unpack_sample, self._paths(Role.SAMPLE))
