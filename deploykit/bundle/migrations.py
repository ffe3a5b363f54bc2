"""Brings the files of an earlier format up to the current one, in memory. The bundle itself is never changed.

Formats 1 and 2 are format 3 without some of the fields that have defaults, so one step serves all three. Format 4
is likewise format 5 without `pruned`, and needs no step. Format 6 lists its scores, where earlier ones had one, and
is format 7 without `frame` and `smallest_side` in the signature.
"""

from typing import Any

from deploykit.core.choices import TaskName
from deploykit.core.record import Tensors

Json = dict[str, Any]
_FIRST_WITH_OWN_SCHEMA = 4
_FIRST_WITH_SEVERAL_SCORES = 6


def migrate_manifest(manifest: Json, format: int) -> Json:
    if format < _FIRST_WITH_OWN_SCHEMA:
        manifest = _with_own_schema(manifest)
    if format < _FIRST_WITH_SEVERAL_SCORES:
        manifest = _with_list_of_scores(manifest)
    return manifest


def _with_list_of_scores(manifest: Json) -> Json:
    """Before format 6, there was at most one score, and only its task said whether it should be low."""
    accuracy = manifest["accuracy"]
    lower_is_better = manifest["signature"]["task"] == TaskName.LANDMARKS
    return manifest | {"scores": [accuracy | {"lower_is_better": lower_is_better}] if accuracy else []}


def _with_own_schema(manifest: Json) -> Json:
    """Before format 4, most facts stood only in the export's result, and trtexec.sh had a role of its own."""
    result = manifest["result"]
    artefacts = [
        artefact | {"role": "converted"} if artefact["role"] == "trtexec" else artefact
        for artefact in manifest["artefacts"]
    ]
    return manifest | {
        "source": result["source"],
        "target": result["target"],
        "precision": result["precision"],
        "pconvs": result["rewrites"]["blocks"],
        "accuracy": result["parity"]["accuracy"],
        "artefacts": artefacts,
    }


def migrate_plan(plan: Json, format: int) -> Json:
    """Before format 4, a tensor's parameters stood in three separate maps, and unlisted layers were FP16."""
    if format >= _FIRST_WITH_OWN_SCHEMA:
        return plan
    zero_points = plan.get("zeros", {})
    for_all_readers = set(plan.get("written", ()))
    tensors = {
        name: {
            "dtype": "uint8" if name in zero_points else "int8",
            "scale": scale,
            "zero_point": zero_points.get(name, 0),
            "for_all_readers": name in for_all_readers,
        }
        for name, scale in plan["scales"].items()
    }
    return {
        "precision": plan["precision"],
        "float_precision": "fp32" if plan["precision"] == "fp32" else "fp16",
        "layers": plan["layers"],
        "tensors": tensors,
        "folded_activations": plan["saturated"],
    }


def migrate_weights(sections: dict[str, Tensors], format: int) -> dict[str, Tensors]:
    """Before format 4, the scales of the weights were called steps."""
    if format >= _FIRST_WITH_OWN_SCHEMA:
        return sections
    return sections | {"scales": sections["steps"]}
