"""Each limit has a fault of a fixed size that it must catch, so none can be removed or much loosened unnoticed.

The faults are applied to real models' outputs, which keeps the many cases quick.
"""

import json
import math
from functools import cache
from importlib.resources import files

import faults
import numpy as np
import pytest
import torch
from conftest import DEMO_DATA, ROOT
from torch import nn

from deploykit.core.choices import Precision
from deploykit.core.runtime import Runtime
from deploykit.data.image_sets import images_to_check
from deploykit.gate import limits
from deploykit.gate.candidates import Candidate
from deploykit.gate.chance import most_events
from deploykit.gate.comparison import SampleComparison, TaskComparison, deviations_of
from deploykit.gate.policy import Policy
from deploykit.gate.samples import Expected, expected
from deploykit.sources.loading import open_source
from deploykit.sources.options import SourceOptions
from deploykit.sources.signature_inference import infer_signature
from deploykit.tasks.registry import task_for


class WellSpread(nn.Module):
    """Gives well spread numbers for each image, as an untrained network would not."""

    def __init__(self, outputs, finish):
        super().__init__()
        self.mix = nn.Linear(48, outputs)
        self.finish = finish

    def forward(self, x):
        values = self.mix(torch.sin(300 * nn.functional.avg_pool2d(x, 40).flatten(1)))
        return self.finish(values)


MODELS = {
    "detect": faults.demo_model,
    **{task: lambda task=task: faults.Detailed(task) for task in ("segment", "pose", "obb")},
    "classify": lambda: WellSpread(6, lambda y: 8 * y),
    "landmarks": lambda: WellSpread(196, lambda y: 0.5 + y / 4),
    "semantic": lambda: WellSpread(4 * 20 * 20, lambda y: y.view(-1, 4, 20, 20)),
    "tensors": lambda: WellSpread(500, lambda y: y),
    "argmax": lambda: WellSpread(2000, lambda y: y.view(-1, 4, 500).argmax(1)),
}


@cache
def observed(name):
    """Returns the task, and the model's outputs on the demo's val images, without their labels."""
    torch.manual_seed(0)
    task = name if name in ("classify", "landmarks", "semantic") else None
    options = SourceOptions(imgsz=160, data=DEMO_DATA / "images", mean=(0,), task=task)
    with open_source(MODELS[name](), options) as source:
        loaded = infer_signature(source, options)
        task = task_for(loaded.signature)
        images = images_to_check(loaded.dataset, task, seed=0, count=64)
        return task, list(expected(source.reference, images))


class Changed(Runtime):
    product = name = "a changed reference"

    def __init__(self, cases, change):
        self._outputs = {}
        for index, case in enumerate(cases):
            outputs = [values.copy() for values in case.outputs.values()]
            change(*outputs, index=index)
            self._outputs[id(case.batch.feeds)] = dict(zip(case.outputs, outputs, strict=True))

    def __call__(self, feeds):
        return self._outputs[id(feeds)]


def candidate(cases, change):
    return Candidate("model", "the model", "", Changed(cases, change), None)


def changing(where=np.s_[:], *, times=1, plus=0, every=1, output=0):
    def change(*outputs, index):
        if index % every == 0:
            outputs[output][where] = outputs[output][where] * times + plus

    return change


def noise(size):
    def change(values, *_, index):
        if values.dtype.kind == "f":
            values *= 1 + size * np.random.default_rng(index).standard_normal(values.shape).astype(np.float32)

    return change


def failed(comparison):
    return {check.id.split(".")[1] for check in comparison.checks if not check.passed}


def rolled(every):
    def change(values, index):
        values[:] = np.roll(values, index % every == 0)

    return change


def one_class_relabelled(values, index):
    values[values == 3] = 0


def one_class_turned(values, index):
    values[:, 8] += 0.25 * (values[:, 4:8].argmax(1) == 0)


def one_class_of_masks_lost(values, _, index):
    values[:, 8:] *= (values[:, 4:8].argmax(1) != 0)[:, None]


FAULTS = {
    "fp32.largest_error": ("tensors", changing(np.s_[0, 0], plus=0.01, every=64)),
    "fp32.typical_error": ("tensors", changing(np.s_[0, 0], plus=0.001)),
    "fp16.typical_error": ("tensors", changing(np.s_[0, 0], plus=0.6)),
    "fp16.rms_error": ("tensors", noise(0.04)),
    "int8.rms_error": ("detect", changing(np.s_[:, :4], times=1.5)),
    "int8.undecoded_rms_error": ("tensors", changing(times=0.8)),
    "fp16.values_changed": ("argmax", changing(np.s_[:, :20], plus=1)),
    "int8.values_changed": ("argmax", changing(np.s_[:, :100], plus=1)),
    "clearly_lost": ("detect", changing(np.s_[:, 4:], times=0, every=4)),
    "score_shift": ("detect", changing(np.s_[:, 4:], times=0.88)),
    "box_mismatch": ("detect", changing(np.s_[:, 0], plus=1.5)),
    "mask_mismatch": ("segment", changing(plus=0.1, output=1)),
    "worst_mask_mismatch": ("segment", one_class_of_masks_lost),
    "keypoint_drift": ("pose", changing(np.s_[:, [8, 11]], plus=2)),
    "worst_keypoint_drift": ("pose", changing(np.s_[:, 11], plus=3)),
    "angle_mismatch": ("obb", changing(np.s_[:, 8], plus=0.11)),
    "worst_angle_mismatch": ("obb", one_class_turned),
    "pixels_changed": ("semantic", changing(np.s_[:, 0], plus=0.15)),
    "top1_changed": ("classify", rolled(every=3)),
    "probability_moved": ("classify", changing(times=0.5)),
    "mean_drift": ("landmarks", changing(plus=0.003)),
    "worst_face_drift": ("landmarks", changing(plus=0.02, every=64)),
    "worst_point_drift": ("landmarks", changing(np.s_[:, 10], plus=0.02)),
}
# Each entry holds the size of the noise at the export, and the build's own fault.
FAULTS_IN_A_BUILD = {
    "fp16.mean_deviation": (0.002, noise(0.04)),
    "fp16.worst_deviation": (0.002, changing(np.s_[:, 7], times=1.1)),
    "int8.mean_deviation": (0.02, noise(0.05)),
    "int8.worst_deviation": (0.02, changing(np.s_[:, 7], times=1.2)),
}


def test_every_limit_has_a_fault_here():
    assert {*FAULTS, *FAULTS_IN_A_BUILD} == limits.LIMITS.keys()
    assert limits.MEASURED.keys() <= limits.LIMITS.keys()


@pytest.mark.parametrize("limit", FAULTS)
def test_a_limit_catches_its_fault_and_lets_rounding_through(limit):
    precision, _, measure = limit.rpartition(".")
    model, fault = FAULTS[limit]
    policy = Policy(Precision(precision or "int8"))
    task, cases = observed(model)
    assert measure in failed(TaskComparison(candidate(cases, fault), task, policy, cases))
    rounding = noise(1e-6 if precision == "fp32" else 5e-4)
    assert not failed(TaskComparison(candidate(cases, rounding), task, policy, cases))


@pytest.mark.parametrize("limit", FAULTS_IN_A_BUILD)
def test_a_build_is_held_to_the_deviation_of_its_export(limit):
    precision, measure = limit.split(".")
    size, fault = FAULTS_IN_A_BUILD[limit]
    policy = Policy(Precision(precision))
    task, cases = observed("tensors")
    recorded = deviations_of(candidate(cases[:12], noise(size)), task, policy, cases[:12])
    assert measure in failed(SampleComparison(candidate(cases, fault), task, policy, cases[:12], recorded))
    # Other images stand for other rounding of the same size.
    assert not failed(SampleComparison(candidate(cases, noise(size)), task, policy, cases[12:36], recorded))


@pytest.mark.parametrize(
    ("model", "fault", "measure"),
    [
        ("detect", changing(np.s_[:, 5], times=0), "clearly_lost_in_class"),
        ("classify", changing(np.s_[:, 2], plus=-100), "top1_changed_in_class"),
        ("argmax", one_class_relabelled, "values_changed_in_class"),
    ],
)
def test_a_lost_class_fails_without_labels_at_any_budget(model, fault, measure):
    task, cases = observed(model)
    assert measure in failed(TaskComparison(candidate(cases, fault), task, Policy(Precision.INT8, max_drop=50), cases))


@pytest.mark.parametrize(("precision", "fails"), [(Precision.FP32, True), (Precision.FP16, False)])
def test_an_argmax_may_change_less_often_in_fp32_than_in_fp16(precision, fails):
    task, cases = observed("argmax")
    changed = candidate(cases, changing(np.s_[:, :3], plus=1))
    assert bool(failed(TaskComparison(changed, task, Policy(precision), cases))) == fails


def test_fp16_may_swing_one_value_on_one_image():
    """DETR's attention does this. `make acceptance` checks its trained weights."""
    task, cases = observed("tensors")
    swung = candidate(cases, changing(np.s_[0, 0], plus=0.6, every=64))
    assert not failed(TaskComparison(swung, task, Policy(Precision.FP16), cases))


def test_int8_masks_that_are_all_empty_are_no_evidence():
    task, cases = observed("segment")
    empty = [Expected(case.batch, case.outputs | {"output1": 0 * case.outputs["output1"]}) for case in cases]
    checks = TaskComparison(candidate(empty, changing()), task, Policy(Precision.INT8), empty).checks
    assert [(check.id, check.compared) for check in checks if not check.passed] == [("model.mask_mismatch", 0)]


def test_each_limit_follows_from_its_measurement_and_is_in_the_manual():
    entries = json.loads(files("deploykit.gate").joinpath("measured.json").read_text())
    page = (ROOT / "docs" / "limits.md").read_text()
    for name, (headroom, _) in limits.MEASURED.items():
        limit, worst, source = entries[name].values()
        assert worst * headroom * 0.999 <= limit <= worst * headroom * 1.1
        assert f"| {worst:g} | {source} | {headroom:g} | {limit:g} |" in page


@pytest.mark.parametrize(("cases", "rate"), [(1, 0.5), (12, 0.15), (40, 0.1), (300, 0.02)])
def test_the_binomial_test_is_exact(cases, rate):
    def at_least(events):
        return sum(math.comb(cases, k) * rate**k * (1 - rate) ** (cases - k) for k in range(events, cases + 1))

    allowed = most_events(cases, rate, 0.01)
    assert at_least(allowed) >= 0.01 > at_least(allowed + 1)
