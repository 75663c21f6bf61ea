"""The plain classifiers that several examples train: an MLP and a ConvNet."""

import math

import numpy as np

import minigrad as mg
from minigrad import nn
from minigrad.arrays import HostArray


def perceptron(width: int, classes: int) -> nn.Sequential:
    first = nn.Dropout(0.2), nn.Linear(width, 1000), nn.ReLU()
    second = nn.Dropout(0.2), nn.Linear(1000, 500), nn.ReLU()
    return nn.Sequential(*first, *second, nn.Dropout(0.2), nn.Linear(500, classes))


def convnet(width: int, classes: int, batch_norm: bool = False) -> nn.Sequential:
    side = math.isqrt(width)
    if side * side != width or side < 4:
        raise ValueError(f"a ConvNet needs square images of 4×4 or more, not {width} values")
    padding = "same" if side < 20 else "valid"  # a small image has no border to spare
    features = nn.Sequential(nn.Unflatten(1, (1, side, side)))
    for below, channels, kernel in (1, 32, 5), (32, 64, 3):
        features.extend([nn.Conv2d(below, channels, kernel, padding=padding), nn.MaxPool2d(2)])
        features.extend([nn.BatchNorm2d(channels), nn.ReLU()] if batch_norm else [nn.ReLU()])
    n_features = features.eval()(np.zeros((1, width))).size  # eval: the statistics must not move
    return features.extend([nn.Flatten(), nn.Dropout(0.4), nn.Linear(n_features, classes)]).train()


def logits(net: nn.Module, rows: HostArray) -> HostArray:
    """The outputs in evaluation mode, a few rows at a time."""
    net.eval()
    with mg.no_grad():
        return np.concatenate([net(rows[at : at + 200]).numpy() for at in range(0, len(rows), 200)])


def error_rate(net: nn.Module, rows: HostArray, labels: HostArray) -> float:
    return float(np.mean(logits(net, rows).argmax(axis=1) != labels))
