"""The steps of `--speedup` in order: rounds of pruning, each with a refit, and then distillation."""

import logging
import math
import time
from typing import Any, NamedTuple

import numpy as np
import onnx
import torch

from deploykit.core.record import Tensors
from deploykit.onnxkit import files
from deploykit.passes.prune.choosing import Chooser
from deploykit.passes.prune.coupling import Coupling
from deploykit.passes.prune.cuts import find_cuts
from deploykit.passes.prune.recovery.checkpoints import Checkpoints
from deploykit.passes.prune.recovery.distillation import Distillation, steady_steps
from deploykit.passes.prune.recovery.images import TrainingImages
from deploykit.passes.prune.recovery.refit import refit
from deploykit.passes.prune.recovery.saliency import measure_saliency
from deploykit.passes.prune.recovery.teacher import Teacher
from deploykit.passes.prune.results import PruningRound
from deploykit.passes.prune.student import Student
from deploykit.passes.rewrite.simplify import tidied
from deploykit.passes.stage import Job
from deploykit.targets.costs import CostModel

logger = logging.getLogger(__name__)

# These are set by judgement, so that a nano detector takes minutes on two cores.
_STEPS = 600  # This is the length of the distillation at --effort 1.
_SPEEDUP_OF_A_ROUND = 1.13  # A saliency holds only for small changes, so it is measured again after each.
_FEWEST_ROUNDS = 3
_SECONDS_BETWEEN_CHECKPOINTS = 20


class Recovered(NamedTuple):
    student: Student
    rounds: tuple[PruningRound, ...]
    steps: int
    steps_reused: int
    distillation_helped: bool
    device: str


class _Goal(NamedTuple):
    """The microseconds that the student may take after this round, and after the last."""

    of_round: float
    of_job: float


@torch.inference_mode(False)  # A caller of the Python API may have turned gradients off.
@torch.enable_grad()
def prune_and_recover(unpruned: Student, job: Job, example: Tensors) -> Recovered:
    assert job.images and job.images.distil
    has_gpu = torch.cuda.is_available()
    images = TrainingImages(job.images.distil, job.seed, torch.device("cuda" if has_gpu else "cpu"))
    with job.progress.working("Preparing to prune"):
        teacher = Teacher(unpruned, job.task, images, example)
        settings = (job.speedup, job.seed, job.pruning_cost, job.task.signature, job.images.calibration_fingerprints)
        machinery = (has_gpu, torch.__version__)
        checkpoints = Checkpoints([files.to_bytes(unpruned.model), repr((settings, machinery)).encode()])

    student, rounds = _prune(teacher, unpruned, job, example, checkpoints)
    steps = round(_STEPS * job.effort)
    steps_reused, helped = _distil(teacher, student, steps, job, checkpoints) if steps else (0, False)
    return Recovered(student, tuple(rounds), steps, steps_reused, helped, "GPU" if has_gpu else "CPU")


def _prune(
    teacher: Teacher, unpruned: Student, job: Job, example: Tensors, checkpoints: Checkpoints
) -> tuple[Student, list[PruningRound]]:
    assert job.speedup
    if saved := checkpoints.load("pruned"):
        student, rounds = _unpacked(saved, example)
    else:
        student, rounds = unpruned.copy(example), []
    exact_time = job.pruning_cost(list(unpruned.model.graph))
    count = max(math.ceil(math.log(job.speedup, _SPEEDUP_OF_A_ROUND)), _FEWEST_ROUNDS)

    for number in job.progress.track(range(len(rounds), count), "Pruning", count - len(rounds)):
        is_last = number + 1 == count
        goal = _Goal(of_round=exact_time / job.speedup ** ((number + 1) / count), of_job=exact_time / job.speedup)
        # The saving of a cut is known only roughly beforehand, so the last round may need a second try.
        while job.pruning_cost(list(student.model.graph)) > goal.of_round:
            student, saving = _one_round(teacher, student, goal, job.pruning_cost, example, number)
            if not saving or not is_last:
                break
        speedup = exact_time / job.pruning_cost(list(student.model.graph))
        error = teacher.error_of(teacher.network_of(student))
        rounds.append(PruningRound(speedup=speedup, error=error))
        logger.info("Round %d has reached %.2f times the speed, with an error of %.3g.", number + 1, speedup, error)
        packed = _packed(student, rounds)
        checkpoints.save("pruned", packed)
        # This run goes on from what it has saved, so that one which is taken up here has the very same graph.
        student, rounds = _unpacked(packed, example)
    return student, rounds


def _one_round(
    teacher: Teacher, student: Student, goal: _Goal, cost: CostModel, example: Tensors, number: int
) -> tuple[Student, float]:
    """Returns the student pruned to about the round's goal and with its layers refitted, and the time saved."""
    time_now = cost(list(student.model.graph))
    coupling = Coupling.of(student.model.graph)
    cuts = list(find_cuts(student.model.graph))
    saliency = measure_saliency(teacher, teacher.network_of(student), coupling, cuts, number)
    chooser = Chooser(coupling, saliency, cost)
    saving = chooser.save(wanted=time_now - goal.of_round, useful=time_now - goal.of_job)
    student = student.without(chooser.narrowing, chooser.cuts, example)
    network = teacher.network_of(student)
    refit(teacher, student, network, number)
    network.store_weights()
    return student, saving


def _packed(student: Student, rounds: list[PruningRound]) -> dict[str, Any]:
    return {
        "model": torch.tensor(np.frombuffer(files.to_bytes(student.model), np.uint8)),
        "channels": {name: channels.tolist() for name, channels in student.channels.items()},
        "rounds": [each.model_dump() for each in rounds],
    }


def _unpacked(saved: dict[str, Any], example: Tensors) -> tuple[Student, list[PruningRound]]:
    model = files.from_proto(onnx.load_from_string(saved["model"].numpy().tobytes()))
    channels = {name: np.array(channels) for name, channels in saved["channels"].items()}
    return Student(tidied(model, example), channels), [PruningRound(**each) for each in saved["rounds"]]


def _distil(teacher: Teacher, student: Student, steps: int, job: Job, checkpoints: Checkpoints) -> tuple[int, bool]:
    """Distils into the student's graph. Returns the steps that an earlier run had taken, and whether it all helped."""
    network = teacher.network_of(student)
    distillation = Distillation(teacher, student, network)
    own_name = f"run_of_{steps}"
    steady = checkpoints.load("steady")
    last_steady_step = steady["step"] if steady else 0
    if saved := checkpoints.load(own_name) or (steady if last_steady_step <= steady_steps(steps) else None):
        distillation.restore(saved)
    steps_reused = distillation.step

    saved_at = time.monotonic()
    for _ in job.progress.track(distillation.run(steps), "Distilling", steps - steps_reused):
        step = distillation.step
        if step in (steady_steps(steps), steps) or time.monotonic() - saved_at > _SECONDS_BETWEEN_CHECKPOINTS:
            serves_longer_runs = last_steady_step < step <= steady_steps(steps)
            checkpoints.save("steady" if serves_longer_runs else own_name, distillation.state())
            saved_at = time.monotonic()

    distilled = distillation.weights()
    before, after = teacher.error_of(network), teacher.error_of(network, distilled)
    logger.info("Distillation has taken the error from %.3g to %.3g.", before, after)
    if after < before:
        network.weights = distilled
        network.store_weights()
    return steps_reused, after < before
