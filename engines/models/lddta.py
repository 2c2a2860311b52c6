"""LDDTA, the small plain network of "Comparing pre-trained models for efficient leaf disease detection"."""

from itertools import pairwise

from torch import nn

CHANNELS = (3, 32, 64, 64, 64, 64, 64)
DENSE = 64


def lddta_features(side: int) -> nn.Sequential:
    """All but the output layer: six unpadded convolutions, each pooled, then the dense layer.

    The paper has no batch normalisation, and neither has a bundle: export folds it into the convolutions.
    """
    layers: list[nn.Module] = []
    for before, after in pairwise(CHANNELS):
        layers += [nn.Conv2d(before, after, 3, bias=False), nn.BatchNorm2d(after)]
        layers += [nn.ReLU(inplace=True), nn.MaxPool2d(2)]
        side = (side - 2) // 2
    layers += [nn.Flatten(), nn.Linear(CHANNELS[-1] * side * side, DENSE), nn.ReLU(inplace=True)]
    # torch's default shrinks the signal at each layer, and a short run's statistics never catch up with that.
    for layer in layers:
        if isinstance(layer, nn.Conv2d | nn.Linear):
            nn.init.kaiming_normal_(layer.weight, nonlinearity="relu")
    return nn.Sequential(*layers)
