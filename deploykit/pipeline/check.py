"""Checks a bundle against its own samples. This needs neither PyTorch nor a dataset."""

from pathlib import Path

from deploykit.bundle.manifest import Role
from deploykit.bundle.reading import Bundle
from deploykit.bundle.writing import MODEL
from deploykit.core.results import Parity
from deploykit.pipeline import gate
from deploykit.tasks import task_for


def check_bundle(folder: Path) -> Parity:
    bundle = Bundle.open(folder)
    bundle.verify()
    task = task_for(bundle.manifest.signature, bundle.manifest.conf)
    rewritten = gate.exact("float.onnx", bundle.graph(Role.FLOAT), task, "This ONNX Runtime gives other results.")
    final = gate.delivered(MODEL, bundle.graph(Role.MODEL), task, bundle.manifest.max_drop)
    return gate.Gate([rewritten], final).run(bundle.samples())
