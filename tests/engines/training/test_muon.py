from copy import deepcopy
from functools import partial

import pytest
import torch
from torch import nn

from engines.training.muon import Muon, orthogonalise


@pytest.mark.parametrize("shape", [(16, 144), (64, 16)])
def test_weak_directions_are_lifted_and_none_is_turned(shape):
    torch.manual_seed(0)
    left, _, right = torch.linalg.svd(torch.randn(shape), full_matrices=False)
    values = left.T @ orthogonalise(left * torch.logspace(0, -1.3, 16) @ right) @ right.T
    torch.testing.assert_close(values, values.diag().diag(), atol=1e-4, rtol=0)
    assert 0.6 < values.diag().min() < values.diag().max() < 1.25


def stepped(optimizer, network, layout=torch.contiguous_format):
    network = deepcopy(network).to(memory_format=layout)
    steps = optimizer(network.parameters(), lr=0.01)
    network(torch.rand(2, 3, 8, 8, generator=torch.Generator().manual_seed(0))).square().mean().backward()
    steps.step()
    return network


def test_a_layer_with_no_gradient_does_not_coast():
    weight = nn.Parameter(torch.ones(16, 16, 1, 1))
    optimizer, after = Muon([weight], weight_decay=0), []
    for gradient in (torch.rand_like(weight), torch.zeros_like(weight)):
        weight.grad = gradient
        optimizer.step()
        after.append(weight.detach().clone())
    assert torch.equal(*after) and not after[0].eq(1).all()


def test_only_channel_mixing_layers_leave_adamw_and_the_layout_changes_nothing():
    torch.manual_seed(0)
    start = nn.Sequential(nn.Conv2d(3, 16, 3), nn.Conv2d(16, 32, 3), nn.Conv2d(32, 2, 1))
    muon, adam = (stepped(kind, start).state_dict() for kind in (Muon, torch.optim.AdamW))
    assert [name for name in muon if not torch.equal(muon[name], adam[name])] == ["1.weight"]
    torch.testing.assert_close(
        stepped(Muon, start, torch.channels_last).state_dict(), muon, atol=1e-4, rtol=0
    )
    gradient_sign = (start[1].weight - adam["1.weight"]).sign()
    assert ((start[1].weight - muon["1.weight"]) * gradient_sign).sum() > 0


def test_bfloat16_takes_nearly_the_same_step():
    torch.manual_seed(0)
    start = nn.Sequential(nn.Conv2d(3, 16, 3), nn.Conv2d(16, 32, 3))
    exact, rounded = (
        (stepped(partial(Muon, bfloat16=short), start)[1].weight - start[1].weight).flatten()
        for short in (False, True)
    )
    assert not torch.equal(exact, rounded)
    assert torch.cosine_similarity(exact, rounded, dim=0) > 0.95
