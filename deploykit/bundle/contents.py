"""How plans and samples are stored: as JSON and `.npz`, which hold data and never code."""

import io
import zipfile
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from pydantic import Field

from deploykit.core.options import Precision
from deploykit.core.plan import LayerPlan, Plan, Weights
from deploykit.core.record import Array, Record, Tensors
from deploykit.data.batches import Batch
from deploykit.gate.samples import Expected


class _StoredPlan(Record):
    precision: Precision
    layers: dict[str, LayerPlan]
    scales: dict[str, float]
    saturated: list[str]
    zeros: dict[str, int] = Field(default_factory=dict)
    written: list[str] = Field(default_factory=list)


def _pack(sections: Mapping[str, Mapping[str, Array]]) -> bytes:
    buffer = io.BytesIO()
    arrays = {f"{section}:{name}": array for section, named in sections.items() for name, array in named.items()}
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:  # numpy's own level is slow.
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array)
    return buffer.getvalue()


def _unpack(path: Path) -> dict[str, Tensors]:
    sections: dict[str, Tensors] = defaultdict(dict)
    with np.load(path) as archive:
        for key, array in archive.items():
            section, _, name = key.partition(":")
            sections[section][name] = array
    return sections


def pack_plan(plan: Plan) -> tuple[bytes, bytes]:
    stored = _StoredPlan(
        precision=plan.precision,
        layers=plan.layers,
        scales=plan.scales,
        saturated=sorted(plan.saturated),
        zeros=plan.zeros,
        written=sorted(plan.written),
    )
    arrays = {
        field: {layer: array for layer, weights in plan.weights.items() if (array := weights[index]) is not None}
        for index, field in enumerate(Weights._fields)
    }
    return stored.model_dump_json(indent=1, exclude_defaults=True).encode(), _pack(arrays)


def unpack_plan(description: Path, arrays: Path) -> Plan:
    stored, fields = _StoredPlan.model_validate_json(description.read_bytes()), _unpack(arrays)
    weights = {
        name: Weights(kernel, fields["bias"][name], fields["steps"].get(name))
        for name, kernel in fields["kernel"].items()
    }
    return Plan(
        stored.precision,
        stored.layers,
        stored.scales,
        weights,
        frozenset(stored.saturated),
        stored.zeros,
        frozenset(stored.written),
    )


def pack_sample(case: Expected) -> bytes:
    return _pack({"input": case.batch.feeds, "output": case.outputs, "count": {"images": np.array(case.batch.images)}})


def unpack_sample(path: Path) -> Expected:
    sections = _unpack(path)
    return Expected(Batch(sections["input"], int(sections["count"]["images"])), sections["output"])
