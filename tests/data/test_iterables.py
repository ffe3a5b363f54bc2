"""A DataLoader, any other iterable, or a file of arrays calibrates and judges."""

import itertools

import numpy as np
import pytest
import torch
from conftest import run
from helpers import save_checkpoint
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import deploykit
from deploykit.data import iterables
from deploykit.data.iterables import read_iterable

LABELS = np.arange(60) % 3
# The channel of each sample's class is the brightest.
SAMPLES = (np.random.default_rng(0).random((60, 3, 8, 8)) + np.eye(3)[LABELS][..., None, None]).astype(np.float32)


@pytest.fixture
def model():
    conv = nn.Conv2d(3, 16, 1)
    conv.weight.data = torch.eye(16, 3)[..., None, None] + 0.01 * conv.weight.data
    head = nn.Conv2d(16, 3, 1, bias=False)
    head.weight.data = torch.eye(3, 16)[..., None, None] + 0.01 * head.weight.data
    conv.bias.data.zero_()
    return nn.Sequential(conv, nn.ReLU(), head, nn.AdaptiveAvgPool2d(1), nn.Flatten())


def tensors(labels=LABELS):
    return TensorDataset(torch.from_numpy(SAMPLES), torch.from_numpy(labels))


def test_a_shuffling_loader_calibrates_and_judges_and_its_samples_are_known_again(model):
    loader = DataLoader(tensors(), batch_size=7, shuffle=True)
    result = deploykit.export(model, data=loader, precision="int8")
    assert result.passed
    assert "Calibrated on 40 images from the DataLoader, and judged on 20 others." in result.notes
    assert (result.parity.accuracy.metric, result.parity.accuracy.exported) == ("top-1", 100)
    assert deploykit.check(model, result.folder, data=loader).parity.images == 20


def test_the_labels_stay_with_their_samples(model):
    labels = np.where(np.arange(60) < 15, (LABELS + 1) % 3, LABELS)
    result = deploykit.export(model, data=DataLoader(tensors(labels), batch_size=8, shuffle=True), batch=7)
    assert result.parity.accuracy.reference == 75


@pytest.mark.parametrize(
    "source",
    [
        lambda: SAMPLES,
        lambda: np.array_split(SAMPLES.astype(float), 7),
        lambda: (torch.from_numpy(batch).requires_grad_() for batch in np.array_split(SAMPLES, 7)),
        lambda: [{"path": ["a"] * 30, "input": batch} for batch in np.split(SAMPLES, 2)],
        lambda: [(tuple(batch), [{"boxes": 1}] * 30) for batch in np.split(SAMPLES, 2)],
        lambda: [(batch, np.zeros((len(batch), len(batch), 5))) for batch in np.array_split(SAMPLES, 7)],
        tensors,
    ],
    ids=["array", "list", "generator", "dicts", "detection", "ragged", "map-style"],
)
def test_each_kind_of_iterable_gives_the_same_samples(source):
    dataset = read_iterable(source())
    np.testing.assert_array_equal(next(iter(dataset.arrays.values())), SAMPLES)
    assert len(dataset.train) == len(SAMPLES)


class TwoInputs(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv1d(4, 4, 3)

    def forward(self, signal, gain, scale=2):
        return scale * self.conv(signal) * gain[..., None]


def test_a_generator_of_tuples_feeds_several_inputs_and_is_read_once():
    batches = ((torch.rand(5, 4, 9), torch.rand(5, 4), torch.ones(5, dtype=int)) for _ in range(4))
    result = deploykit.export(TwoInputs(), data=batches)
    assert (result.passed, result.parity.images) == (True, 20)
    assert "Input: 1x4x9, 1x4" in result.notes[0]


def test_an_endless_iterable_is_cut_short_and_says_so(monkeypatch):
    monkeypatch.setattr(iterables, "MOST_SAMPLES", 50)
    dataset = read_iterable(np.full((4, 2), number) + np.arange(4)[:, None] / 4 for number in itertools.count())
    assert (len(dataset.train), dataset.location) == (50, "the first 50 samples of the generator")


def failing():
    yield SAMPLES
    raise KeyError("sensor")


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ([], "yields no samples"),
        (["a.jpg"], "does not start with an array"),
        ([SAMPLES, SAMPLES[..., :4]], "differ in shape"),
        (failing(), r"raised KeyError: 'sensor', at .*test_iterables.py"),
        ([{"clean": SAMPLES, "noisy": SAMPLES}], "reads input, but the samples are clean, noisy"),
        (7, "Give a path, a DataLoader"),
        ([(SAMPLES, LABELS + 1)], "run from 1 to 3"),
    ],
)
def test_a_bad_iterable_is_named(model, source, cause):
    with pytest.raises(deploykit.DeploykitError, match=cause):
        deploykit.export(model, data=source)


def test_files_of_arrays_serve_the_command_line(model):
    checkpoint = save_checkpoint("net.pt", model)
    np.save("samples.npy", SAMPLES)
    np.savez("labelled.npz", images=SAMPLES, labels=LABELS)
    assert run("export", checkpoint, "--precision", "int8", "--data", "samples.npy").exit_code == 0
    assert "top-1 100.0 → 100.0" in run("export", checkpoint, "--data", "labelled.npz").stdout
    np.save("objects.npy", np.array([{}, []], object))
    outcome = run("export", checkpoint, "--data", "objects.npy")
    assert (outcome.exit_code, "is not an .npy file of numbers" in outcome.stderr) == (2, True)
