"""What pruning learns from a few images must hold on others."""

import pytest
import torch

from deploykit.passes.prune.recovery.network import Weights
from deploykit.passes.prune.recovery.redundancy import Moments
from deploykit.passes.prune.recovery.refit import _solved

INPUTS = 100
ZEROS = Weights(torch.zeros(4, INPUTS), torch.zeros(4))


def test_the_refit_finds_a_true_relation():
    kernel, patches = torch.randn(4, INPUTS), torch.randn(400, INPUTS) + 3
    solved = _solved(patches, patches @ kernel.T + 2, ZEROS, held_out=100)
    fresh = torch.randn(50, INPUTS) + 3
    torch.testing.assert_close(fresh @ solved.kernel.T + solved.bias, fresh @ kernel.T + 2, atol=0.1, rtol=0)


def test_the_refit_does_not_fit_the_accidents_of_a_few_images():
    """The rows are many, but those of one image are nearly alike, and its error has nothing to do with them."""
    patches = torch.randn(40, INPUTS).repeat_interleave(50, 0) + 0.01 * torch.randn(2000, INPUTS)
    errors = torch.randn(40, 4).repeat_interleave(50, 0)
    solved = _solved(patches, errors, ZEROS, held_out=500)
    # A small fixed ridge fits these exactly, and adds about 0.7 on other images.
    assert (torch.randn(1000, INPUTS) @ solved.kernel.T).square().mean() < 0.1


def test_a_channel_that_tells_scenes_apart_is_not_taken_for_redundant():
    """The first two channels are copies. The third is constant within each batch."""
    moments, batches = Moments(), []
    for scene in torch.randn(16):
        texture = torch.randn(2, 1, 8, 8)
        batches.append(torch.cat([texture, 2 * texture + 5, torch.full_like(texture, scene)], 1))
        moments.add(batches[-1])
    x = torch.cat(batches)
    share_lost = moments.each_given_the_others()(x).square().mean((0, 2, 3)) / x.var((0, 2, 3))
    assert share_lost.tolist() == pytest.approx([0, 0, 1], abs=0.02)
    assert moments.last_given_the_first(2)(x).square().mean((0, 2, 3)).tolist() == pytest.approx(
        [0, float(x[:, 2].var())], abs=0.02
    )
