"""`deploykit package`: from a bundle to the folder that Triton or DeepStream reads."""

import re
from pathlib import Path

from deploykit.bundle.manifest import Role
from deploykit.bundle.reading import Bundle
from deploykit.commands.options import Consumer, PackageOptions
from deploykit.core.atomic import replace_folder
from deploykit.core.errors import DeploykitError
from deploykit.core.progress import SILENT, Progress
from deploykit.core.signature import YOLO_IOU
from deploykit.results import PackageResult
from deploykit.serving import Package, deepstream, triton
from deploykit.targets.options import TritonBackend


def run(options: PackageOptions, progress: Progress = SILENT) -> PackageResult:
    bundle = Bundle.open(options.bundle)
    name = re.sub(r"[^\w-]", "_", bundle.folder.resolve().name.removesuffix("_deploy")) or "model"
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
    is_engine = (options.backend or bundle.target.triton_backend) is TritonBackend.TENSORRT
    if is_engine:
        content = bundle.target.engine_to_serve(bundle.folder, "or use --backend onnxruntime").content
    else:
        content = bundle.read(Role.MODEL)
    return triton.package(name, bundle.manifest.signature, bundle.exported_model(), content, is_engine=is_engine)


def _for_deepstream(bundle: Bundle) -> Package:
    manifest = bundle.manifest
    deepstream.require_readable(manifest.signature)  # First, since a new export would undo a build.
    content, origin = bundle.target.engine_to_serve(bundle.folder, "and package it there")
    dla = origin.dla if origin else None
    return deepstream.package(manifest.signature, manifest.precision, manifest.conf, YOLO_IOU, content, dla)
