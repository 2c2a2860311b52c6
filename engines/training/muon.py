"""Muon: momentum whose update to each layer is made orthogonal, so that its weak directions learn too.

PyTorch's takes no convolutions. Its and Ultralytics' always use bfloat16, which most CPUs only emulate.
"""

import math
from typing import Any

import torch

# Keller Jordan's quintic, which lifts small singular values towards 1 as fast as it can.
QUINTIC = (3.4445, -4.775, 2.0315)
ROUNDS = 3
# The root mean square of a typical AdamW update. Matching it lets one rate serve both.
ADAM_RMS = 0.2


def orthogonalise(matrix: torch.Tensor) -> torch.Tensor:
    """The matrix with the same singular vectors, and singular values near 1."""
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonalise(matrix.T).T
    a, b, c = QUINTIC
    x = matrix / (matrix.norm() + 1e-12)
    for _ in range(ROUNDS):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x


def _mixes_channels(weight: torch.Tensor) -> bool:
    """False for biases, norms, depthwise filters, the first layer and a few classes' outputs."""
    return weight.ndim == 4 and min(weight.shape[:2]) >= 16


class Muon(torch.optim.AdamW):
    """Muon for the convolutions that mix channels, and AdamW for every other parameter."""

    def __init__(self, parameters: Any, bfloat16: bool = False, **options: Any) -> None:
        super().__init__(parameters, **options)
        self._format = torch.bfloat16 if bfloat16 else torch.float32

    @torch.no_grad()
    def step(self) -> None:
        for group in self.param_groups:
            for weight in group["params"]:
                if weight.grad is not None and _mixes_channels(weight):
                    self._update(weight, group["lr"], group["betas"][0], group["weight_decay"])
                    weight.grad = None  # So AdamW passes over it.
        super().step()

    def _update(self, weight: torch.Tensor, rate: float, momentum: float, decay: float) -> None:
        state = self.state[weight]
        if not state:
            # AdamW's load_state_dict wants a step in every state.
            state.update(step=torch.zeros(()), mean=torch.zeros_like(weight))
        ahead = weight.grad.lerp(state["mean"].lerp_(weight.grad, 1 - momentum), momentum)
        rows = ahead.permute(0, 2, 3, 1)  # Channels-last weights flatten without a copy.
        # A head's level that met no object has no gradient, and its stale momentum would be a full step.
        update = orthogonalise(rows.flatten(1).to(self._format)) * weight.grad.any()
        size = rate * ADAM_RMS * math.sqrt(max(update.shape))
        weight.mul_(1 - rate * decay).sub_(update.reshape(rows.shape).permute(0, 3, 1, 2), alpha=size)
