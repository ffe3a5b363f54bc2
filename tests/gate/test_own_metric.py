"""The user's own metric judges a model whose head deploykit does not know."""

import importlib
import json
import sys
from pathlib import Path

import numpy as np
import pytest
import shapes
import torch
from conftest import contents, run
from helpers import failed_ids
from shape_models import SIZE, Yolo, as_input
from stand_ins import install
from torch import nn

import deploykit

SCENES = list(shapes.scenes(30, seed=7))
IMAGES, COUNTS = as_input(SCENES), np.array([len(scene.shapes) for scene in SCENES])
CALIBRATION = [as_input(shapes.scenes(24, seed=8))]
FLOAT = {"imgsz": SIZE, "precision": "fp32"}


class Counter(nn.Module):
    """It says how likely each half of the image is to hold a shape."""

    def __init__(self, backbone, bias=0.0):
        super().__init__()
        self.backbone, self.bias = backbone, bias

    def forward(self, images):
        logits = self.backbone(images)[0]["logits"].reshape(-1, 24, 2, 6).amax((1, 3))
        return (logits + self.bias).sigmoid()[:, None, None], logits


def right_counts(run):
    halves, _ = run(IMAGES)
    return 100 * np.mean((halves > 0.5).sum((1, 2, 3)) == COUNTS)


def count_error(run):
    return np.abs(run(IMAGES)[0].sum((1, 2, 3)) - COUNTS).mean()


@pytest.fixture(scope="module")
def healthy(backbone, tmp_path_factory):
    calls = []

    def counted(run):
        calls.append(run)
        return right_counts(run)

    folder = tmp_path_factory.mktemp("healthy")
    result = deploykit.export(
        Counter(backbone), data=CALIBRATION, metric=counted, precision="int8", batch=4, output=folder
    )
    return result, calls


@pytest.fixture
def faulty(backbone):
    return deploykit.export(Counter(backbone, bias=-9), output="faulty", **FLOAT).folder / "model.onnx"


def test_it_judges_int8_with_few_calls(healthy):
    result, calls = healthy
    accuracy = result.parity.accuracy
    assert (result.passed, result.parity.verdict, result.parity.evidence) == (True, "simulated on the CPU", "labels")
    assert (accuracy.metric, accuracy.images) == ("counted", 30)
    assert accuracy.reference > 90
    assert accuracy.calls == len(calls) == 2 + (accuracy.exported == accuracy.reference)


def test_it_fails_what_the_numbers_would_let_through_in_either_direction(backbone, faulty):
    loose = {"atol": 1e3}
    assert deploykit.check(Counter(backbone), faulty, **loose).passed
    assert failed_ids(deploykit.check(Counter(backbone), faulty, metric=right_counts, **loose)) == {"model.loss"}
    as_error = {"metric": count_error, "lower_is_better": True, "max_drop": 0.1, **loose}
    assert failed_ids(deploykit.check(Counter(backbone), faulty, **as_error)) == {"model.loss"}
    assert deploykit.check(Counter(backbone, bias=-9), faulty, **as_error).passed
    wrong_way = as_error | {"lower_is_better": False}
    assert failed_ids(deploykit.check(Counter(backbone), faulty, **wrong_way)) == {"model.gain"}


def test_a_refused_plan_is_followed_by_a_safer_one(backbone):
    scores = iter([90, 80, 89.5])
    result = deploykit.export(
        Counter(backbone), data=CALIBRATION, metric=lambda run: run(IMAGES) and next(scores), precision="int8"
    )
    assert (result.passed, result.plans_judged, result.parity.accuracy.calls) == (True, 2, 3)


def test_a_bundle_is_checked_with_it_and_without_it(healthy, backbone):
    result, _ = healthy
    assert deploykit.check(result.folder).passed
    for checked in (
        deploykit.check(result.folder, metric=right_counts),
        deploykit.check(Counter(backbone), result.folder, metric=right_counts),
        deploykit.check(Counter(backbone), result.folder / "model.onnx", metric=right_counts),
    ):
        assert checked.passed
        assert checked.parity.accuracy.exported == result.parity.accuracy.exported
    assert "model.min_score" in failed_ids(deploykit.check(result.folder, metric=right_counts, min_score=101))


def test_a_bundle_remembers_that_lower_is_better(backbone):
    options = {"metric": count_error, "lower_is_better": True, "max_drop": 0.1, "min_score": 0.9}
    folder = deploykit.export(Counter(backbone), **options, **FLOAT).folder
    checked = deploykit.check(folder, metric=count_error)
    assert (checked.passed, checked.parity.accuracy.lower_is_better) == (True, True)


def test_what_was_asked_of_one_metric_is_not_asked_of_another(backbone):
    folder = deploykit.export(Counter(backbone), metric=right_counts, max_drop=2, min_score=80, **FLOAT).folder
    assert "model.min_score" in {check.id for check in deploykit.check(folder, metric=right_counts).parity.checks}
    assert deploykit.check(folder, metric=lambda run: right_counts(run) / 2).passed
    with pytest.raises(deploykit.DeploykitError, match="the budget of 2 would let a ruined model pass"):
        deploykit.check(folder, metric=lambda run: right_counts(run) / 100)


def test_it_judges_an_engine(backbone, monkeypatch):
    folder = deploykit.export(Counter(backbone), imgsz=SIZE).folder
    install(monkeypatch, "10.3.0")
    built = deploykit.build(folder, metric=right_counts)
    assert (built.verdict, built.parity.accuracy.metric) == ("verified on the device", "right_counts")
    scores = iter([90, 80])
    assert not deploykit.build(folder, metric=lambda run: run(IMAGES) and next(scores)).passed


def test_it_judges_a_pruned_model_with_no_labels(backbone):
    options = {"data": CALIBRATION, "speedup": 1.15, "effort": 0, "max_drop": 20, "target": "onnxruntime"}
    result = deploykit.export(Counter(backbone), metric=right_counts, **options)
    assert result.passed
    assert result.after.multiply_adds < result.before.multiply_adds
    assert (
        deploykit.check(result.folder, metric=right_counts).parity.accuracy.reference
        == result.parity.accuracy.reference
    )


def test_it_replaces_a_known_tasks_labels(backbone):
    def found(run):
        return 100 * np.mean(run(IMAGES)[0][:, 4:].max((1, 2)) > 0.5)

    parity = deploykit.export(
        Yolo(backbone, "pose"), data=shapes.write_yolo("set", "pose"), metric=found, **FLOAT
    ).parity
    assert [score.metric for score in parity.scores] == ["found"]
    assert parity.agreement


def test_run_gives_each_sample_its_own_outputs_whatever_the_batch(backbone):
    seen = []

    def record(run):
        seen.append(run(torch.from_numpy(IMAGES[:7]).double())[1])
        return 50 + seen[-1].any()

    deploykit.export(Counter(backbone), metric=record, batch=3, **FLOAT)
    with torch.no_grad():
        wanted = Counter(backbone)(torch.from_numpy(IMAGES[:7]))[1]
    np.testing.assert_allclose(seen[:2], [wanted, wanted], atol=1e-3)


def used_up():
    batches = iter([IMAGES])
    return lambda run: 50 + len([run(batch) for batch in batches])


@pytest.mark.parametrize(
    ("metric", "cause"),
    [
        (lambda run: 80, "never ran the model"),
        (lambda run: run(IMAGES) and 80, "even when every output is zero"),
        (lambda run: run(IMAGES.astype(np.uint8)), "with uint8"),
        (used_up(), "never ran the model"),
        (lambda run: right_counts(run) / 100, "would let a ruined model pass"),
        (lambda run: {"mAP": right_counts(run)}, "which is not a number"),
        (lambda run: run(IMAGES) and float("nan"), "finite"),
        (lambda run: run(IMAGES[0]), r"float32 \[3, 96, 96\], but the model reads float32 \[N, 3, 96, 96\]"),
        (lambda run: run(IMAGES, IMAGES), "but the model reads"),
        (lambda run: run(IMAGES)[5], r"Your metric `<lambda>` raised IndexError: .* at .*test_own_metric.py:\d+"),
        (lambda run: sys.exit(0), "raised SystemExit"),
    ],
)
def test_a_metric_that_cannot_judge_is_refused(backbone, metric, cause):
    with pytest.raises(deploykit.DeploykitError, match=cause):
        deploykit.export(Counter(backbone), metric=metric, **FLOAT)
    assert not list(Path().iterdir())


def test_a_score_that_only_the_export_loses_to_nan_fails(backbone):
    scores = iter([90, float("nan")])
    assert not deploykit.export(Counter(backbone), metric=lambda run: run(IMAGES) and next(scores), **FLOAT).passed


class TestOnTheCommandLine:
    @pytest.fixture
    def model(self, backbone):
        Path("own").mkdir()
        np.savez("own/val.npz", images=IMAGES, counts=COUNTS)
        Path("own/neighbour_of_the_metric.py").write_text("THRESHOLD = 0.5")
        Path("own/evaluate.py").write_text(
            "from pathlib import Path\nimport numpy as np\n\n"
            "def score(run):\n"
            "    from neighbour_of_the_metric import THRESHOLD\n"
            "    print('a secret line')\n"
            "    val = np.load(Path(__file__).with_name('val.npz'))\n"
            "    return 100 * np.mean((run(val['images'])[0] > THRESHOLD).sum((1, 2, 3)) == val['counts'])\n\n"
            "if __name__ == '__main__':\n    raise SystemExit(1)\n"
        )
        return deploykit.export(Counter(backbone), output="float", **FLOAT).folder / "model.onnx"

    def test_a_file_judges_and_is_not_stored(self, model):
        outcome = run("export", model, "--metric", "own/evaluate.py:score", "--json")
        assert json.loads(outcome.stdout)["parity"]["accuracy"]["metric"] == "score"
        assert not any(b"evaluate" in each or b"secret" in each for each in contents(Path("model_deploy")).values())
        summary = run("check", "model_deploy", "--metric", "own/evaluate.py:score").stdout
        assert "on 30 samples, by your metric (higher is better; 3 calls)" in summary

    def test_its_classes_can_be_pickled_though_the_caller_has_imported_the_file_too(self, model, monkeypatch):
        Path("own/pickling.py").write_text(
            "import pickle, evaluate\nclass Frames: pass\n"
            "def score(run):\n    pickle.dumps(Frames())\n    return evaluate.score(run)\n"
        )
        monkeypatch.syspath_prepend("own")
        own = importlib.import_module("pickling")
        assert deploykit.check(model.parent, metric="own/pickling.py:score").passed
        assert sys.modules.pop("pickling") is own
        del sys.modules["evaluate"]

    @pytest.mark.parametrize(
        ("words", "cause"),
        [
            (["--metric", "own/evaluate.py"], "names no function"),
            (["--metric", "absent.py:score"], "does not exist"),
            (["--metric", "own/evaluate.py:scor"], "has no function called scor"),
            (["--metric", "own/val.npz:score"], "own/val.npz raised SyntaxError"),
            (["--lower-is-better"], "there is none"),
        ],
    )
    def test_a_bad_option_is_named(self, model, words, cause):
        outcome = run("export", model, *words)
        assert outcome.exit_code == 2
        assert cause in outcome.stderr
