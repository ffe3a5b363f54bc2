"""Each task's distillation errors are zero for equal outputs, and see every part that a prediction uses."""

import pytest
import torch

from deploykit.core.signature import Part, Signature, TensorSpec
from deploykit.tasks.layouts import parts_along
from deploykit.tasks.registry import task_for

PROTOTYPES = Part(name="prototypes", output="prototypes")
CASES = {
    "dense head": ("detect", (7, 20), parts_along("y", 1, {"boxes": 4, "scores": 3})),
    "objectness": ("detect", (20, 8), parts_along("y", 2, {"boxes": 4, "objectness": 1, "scores": 3})),
    "end to end": ("detect", (20, 6), parts_along("y", 2, {"boxes": 4, "scores": 1, "labels": 1})),
    "keypoints": ("pose", (11, 20), parts_along("y", 1, {"boxes": 4, "scores": 1, "keypoints": 6})),
    "angles": ("obb", (7, 20), parts_along("y", 1, {"boxes": 4, "scores": 2, "angles": 1})),
    "masks": ("segment", (9, 20), (*parts_along("y", 1, {"boxes": 4, "scores": 2, "masks": 3}), PROTOTYPES)),
    "logits": ("classify", (5,), (Part(name="logits", output="y"),)),
    "probabilities": ("classify", (5,), (Part(name="probabilities", output="y"),)),
    "landmarks": ("landmarks", (10,), (Part(name="landmarks", output="y"),)),
    "unknown": ("tensors", (2, 3, 4), (Part(name="y", output="y"),)),
}


@pytest.mark.parametrize("case", CASES)
def test_the_loss_is_zero_only_for_the_teachers_outputs(case):
    name, shape, parts = CASES[case]
    signature = Signature(
        task=name,
        inputs=[TensorSpec(name="x", shape=(1, 3, 32, 32))],
        outputs=[TensorSpec(name="y", shape=(1, *shape))],
        parts=parts,
        keypoints=(2, 3) if name == "pose" else None,
    )
    task = task_for(signature, 0.25)
    teacher = {"y": torch.rand(2, *shape), "prototypes": torch.rand(2, 3, 8, 8)}
    teacher["y"][0] = teacher["y"][0].round()  # A probability of exactly 0 or 1 must still have a finite gradient.

    def loss(student):
        return sum(errors.square().sum() for errors in task.distillation_errors(teacher, student))

    assert loss(teacher) == 0
    for part in parts:
        student = {output: values.clone() for output, values in teacher.items()}
        part.of(student)[1].copy_(torch.rand(part.of(student)[1].shape))
        changed = student[part.output].requires_grad_()
        assert (loss(student) > 0) == (part.name != "labels"), part.name
        assert torch.autograd.grad(loss(student), changed)[0].isfinite().all()
