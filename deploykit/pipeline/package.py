"""From a bundle to the folder that Triton or DeepStream reads."""

import re
from pathlib import Path

from deploykit.bundle import engines
from deploykit.bundle.folder import replace_folder
from deploykit.bundle.manifest import Role
from deploykit.bundle.reading import Bundle
from deploykit.core.errors import DeploykitError
from deploykit.core.options import DEFAULT_IOU, Consumer, PackageOptions, TritonBackend
from deploykit.core.results import PackageResult
from deploykit.serving import Package, deepstream, triton


def package(folder: Path, options: PackageOptions) -> PackageResult:
    bundle = Bundle.open(folder)
    name = re.sub(r"[^\w-]", "_", folder.resolve().name.removesuffix("_deploy")) or "model"
    root = options.output or Path(f"{name}_{options.consumer}")
    destination = root / name if options.consumer is Consumer.TRITON else root
    made = _for_triton(bundle, name, options) if options.consumer is Consumer.TRITON else _for_deepstream(bundle)
    if destination.exists() and (destination.is_file() or any(destination.iterdir())):
        raise DeploykitError(
            f"{destination} exists, and its configuration may have been edited. Nothing in it was touched.",
            "Remove it, or give -o another folder.",
        )
    replace_folder(destination, made.files, ())
    return PackageResult(folder=root, files=tuple(destination / file for file in made.files), notes=tuple(made.notes))


def _for_triton(bundle: Bundle, name: str, options: PackageOptions) -> Package:
    is_engine = options.backend is TritonBackend.TENSORRT if options.backend else bundle.target.builds_engine
    content = _engine(bundle, "or use --backend onnxruntime")[0] if is_engine else bundle.read(Role.MODEL)
    return triton.package(name, bundle.manifest.signature, bundle.graph(Role.MODEL), content, is_engine=is_engine)


def _for_deepstream(bundle: Bundle) -> Package:
    manifest = bundle.manifest
    deepstream.require_readable(manifest.signature)  # First, since a new export would undo a build.
    plan, origin = _engine(bundle, "and package it there")
    dla = origin.dla if origin else None
    return deepstream.package(manifest.signature, manifest.result.precision, manifest.conf, DEFAULT_IOU, plan, dla)


def _engine(bundle: Bundle, otherwise: str) -> tuple[bytes, engines.Origin | None]:
    if not bundle.target.builds_engine:
        raise DeploykitError(
            f"{bundle.folder} was exported for {bundle.target.name}, and has no engine.",
            "Export with --target jetpack6 or --target tensorrt.",
        )
    if not (path := bundle.folder / engines.ENGINE).exists():
        raise DeploykitError(
            f"{bundle.folder} has no engine yet.", f"Run `deploykit build` on the device, {otherwise}."
        )
    return engines.read_engine(path)
