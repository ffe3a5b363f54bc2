"""A graph gives the same in PyTorch, on several images at once, as it does in ONNX Runtime on each alone."""

import numpy as np
import pytest
import torch
from helpers import assert_equal_outputs, randomised, traced
from torch import nn
from torch.nn import functional

from deploykit.core.errors import DeploykitError
from deploykit.data.probes import probe
from deploykit.onnxkit.session import Session
from deploykit.passes.prune.recovery.network import Network
from deploykit.passes.rewrite.simplify import simplified


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def attention_in_areas(x):
    """It moves a part of the positions into the batch, as YOLOv13 does."""
    rows = x.flatten(2).transpose(1, 2).reshape(x.shape[0] * 4, -1, 16)
    weights = torch.einsum("bic,bjc->bij", rows, rows).softmax(-1)
    return (weights @ rows).reshape(x.shape[0], -1, 16)


def best_rows(x):
    rows = x.flatten(2).transpose(1, 2)
    scores, indices = rows.amax(2).topk(5)
    picked = rows.gather(1, indices[..., None].repeat(1, 1, 16))
    return torch.cat([picked, scores[..., None], (indices % 3 + indices // 7)[..., None].float()], 2)


def arithmetic(x):
    positive = x.abs() + 1
    chosen = torch.where((x > 0) & ~(x >= 1) | (x < -1) & (x <= 0), x.sin(), -x.cos())
    return (
        chosen + positive.log() * positive.sqrt().reciprocal() + x.exp().pow(2) - x.maximum(x.tanh()).minimum(positive)
    )


def reductions(x):
    return x.sum(1, True) + x.amin((2, 3), True) + x.norm(dim=2, keepdim=True) + x.log_softmax(1) + x[:, 3].unsqueeze(1)


GRAPHS = {
    "windows": lambda: nn.Sequential(
        nn.ZeroPad2d((1, 0, 2, 1)),
        nn.Conv2d(16, 16, (3, 2), (2, 1), (1, 0), (1, 2), groups=2),
        nn.ConvTranspose2d(16, 8, 3, 2, 1, 1),
        nn.MaxPool2d(3, 2, 1, ceil_mode=True),
        nn.AvgPool2d(3, 1, 1, count_include_pad=False),
        nn.ReplicationPad2d(1),
    ),
    "resizing": lambda: nn.Sequential(
        nn.Upsample(scale_factor=2),
        nn.Upsample((9, 7), mode="bilinear"),
        nn.Upsample(scale_factor=2, mode="bilinear", align_corners=True),
        Function(lambda x: functional.grid_sample(x, x[:, :2].permute(0, 2, 3, 1), align_corners=False)),
    ),
    "activations": lambda: Function(
        lambda x: sum(
            getattr(functional, name)(4 * x + shift)
            for shift, name in enumerate(
                ["silu", "gelu", "mish", "hardswish", "hardsigmoid", "relu6", "elu", "celu", "selu", "softplus"], -5
            )
        )
    ),
    "norms": lambda: nn.Sequential(nn.BatchNorm2d(16), nn.PReLU(16), nn.GroupNorm(4, 16), nn.LayerNorm([8, 12])),
    "classifier": lambda: nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 7)),
    "slices": lambda: Function(lambda x: torch.cat([x[..., ::2, 1::2].flip(3), *x[:, 2:, 4:, :6].split(7, 1)], 1)),
    "attention": lambda: Function(attention_in_areas),
    "best rows": lambda: Function(best_rows),
    "arithmetic": lambda: Function(arithmetic),
    "reductions": lambda: Function(reductions),
}


def network_of(module, **options):
    source = traced(randomised(module), size=(8, 12), **options)
    feeds = [probe(source.inputs, None, seed).feeds for seed in range(3)]
    model = simplified(source.traced_model, feeds[0])
    return Network(model, feeds[0], torch.device("cpu")), model, feeds


def stacked(tensors):
    return {name: np.concatenate([each[name] for each in tensors]) for name in tensors[0]}


@pytest.mark.parametrize(
    ("name", "options"),
    [*((name, {}) for name in GRAPHS), ("attention", {"batch": 2}), ("attention", {"dynamic": True})],
)
def test_it_computes_what_onnx_runtime_does(name, options):
    network, model, feeds = network_of(GRAPHS[name](), **options)
    got = network({name: torch.tensor(values) for name, values in stacked(feeds).items()})
    wanted = stacked([Session(model)(each) for each in feeds])
    assert_equal_outputs(wanted, {name: values.numpy() for name, values in got.items()}, tolerance=1e-4)


def test_a_student_can_be_given_its_teachers_choice_of_rows():
    network, _, feeds = network_of(Function(best_rows))
    first, second = ({name: torch.tensor(values) for name, values in each.items()} for each in feeds[:2])
    (choice,) = network.choices
    teachers = network(first, taps=[choice])[choice]
    assert not network(second, taps=[choice])[choice].equal(teachers)
    assert network(second, taps=[choice], choices={choice: teachers})[choice].equal(teachers)


def test_an_operator_with_no_gradient_is_named_with_its_module():
    with pytest.raises(DeploykitError, match="cannot take gradients through CumSum in 2"):
        network_of(Function(lambda x: x.cumsum(1)))
