"""Opens a bundle. Every file is checked against its hash before it is used."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import onnx_ir as ir
from pydantic import ValidationError

from deploykit.bundle import contents
from deploykit.bundle.folder import recover
from deploykit.bundle.manifest import FILE_NAME, FORMAT, Artefact, Manifest, Role, Versioned, sha256
from deploykit.core.errors import DeploykitError
from deploykit.core.plan import Plan
from deploykit.onnxkit import files
from deploykit.parity.comparison import Expected

_COPY_AGAIN = "Copy the whole bundle again, or export it again."


@dataclass(frozen=True)
class Bundle:
    folder: Path
    manifest: Manifest

    @classmethod
    def open(cls, folder: Path) -> "Bundle":
        recover(folder)
        file = folder / FILE_NAME
        if not file.is_file():
            cause = (
                f"{folder} is not a bundle: it has no {FILE_NAME}." if folder.exists() else f"{folder} does not exist."
            )
            raise DeploykitError(cause, "Give the folder that `deploykit export` wrote.")
        try:
            if (header := Versioned.model_validate_json(file.read_bytes())).format > FORMAT:
                raise DeploykitError(
                    f"{folder} was written by deploykit {header.deploykit}, in a newer format.",
                    "Upgrade deploykit here.",
                )
            return cls(folder, Manifest.model_validate_json(file.read_bytes()))
        except ValidationError as error:
            raise DeploykitError(
                f"{file} is damaged, or is not deploykit's: {error.errors()[0]['msg']}.", _COPY_AGAIN
            ) from error

    def _checked(self, artefact: Artefact) -> Path:
        path = self.folder / artefact.path
        if not path.resolve().is_relative_to(self.folder.resolve()):
            raise DeploykitError(f"The manifest names {artefact.path}, which lies outside the bundle.", _COPY_AGAIN)
        if not path.is_file():
            raise DeploykitError(f"{path} is missing from the bundle.", _COPY_AGAIN)
        if sha256(path) != artefact.sha256:
            raise DeploykitError(f"{path} has changed since the export: its hash differs.", _COPY_AGAIN)
        return path

    def _paths(self, role: Role) -> list[Path]:
        paths = [self._checked(artefact) for artefact in self.manifest.artefacts if artefact.role is role]
        if not paths:
            raise DeploykitError(f"The manifest in {self.folder} lists no {role} file.", _COPY_AGAIN)
        return paths

    def verify(self) -> None:
        for artefact in self.manifest.artefacts:
            self._checked(artefact)

    def graph(self, role: Role) -> ir.Model:
        return files.load(self._paths(role)[0])

    def plan(self) -> Plan:
        return contents.unpack_plan(self._paths(Role.PLAN)[0], self._paths(Role.WEIGHTS)[0])

    def samples(self) -> Iterator[Expected]:
        return map(contents.unpack_sample, self._paths(Role.SAMPLE))
