"""The dense layer."""

import math
from typing import Any

import numpy as np

from minigrad import random
from minigrad.backend import Array
from minigrad.fusion import fused
from minigrad.nn.module import Module, Parameter


@fused
def affine(x: Array, weight: Array, bias: Array) -> Array:
    """x Wᵀ + b, for x of shape (..., in), W of (out, in), and b of (out,) or None."""
    return x @ weight.T if bias is None else x @ weight.T + bias


@affine.fast
def _(x: Array, weight: Array, bias: Array) -> Any:
    rows = x.reshape(math.prod(x.shape[:-1]), x.shape[-1])
    out = rows @ weight.T
    if bias is not None:
        out += bias

    def backward(g: Array, wanted: Any) -> Any:
        g = g.reshape(len(rows), len(weight))
        return (
            (g @ weight).reshape(x.shape) if 0 in wanted else None,
            g.T @ rows if 1 in wanted else None,
            g.sum(axis=0) if 2 in wanted else None,
        )

    return out.reshape(*x.shape[:-1], len(weight)), backward


class Linear(Module):
    """y = x Wᵀ + b (Berglund 2017, Eq. 2.14). W and b start uniform in ±1/√in_features."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: str | None = None,
        dtype: Any = np.float32,
    ):
        self.in_features, self.out_features = in_features, out_features
        bound = 1 / math.sqrt(max(in_features, 1))

        def draw(*shape: int) -> Parameter:
            return Parameter((2 * random.uniform(shape, dtype, device) - 1) * bound)

        self.weight = draw(out_features, in_features)
        self.bias = draw(out_features) if bias else None

    def forward(self, x: Any) -> Array:
        x = self.as_input(x)
        if x.shape[-1:] != self.weight.shape[1:]:
            raise ValueError(f"Linear expects {self.weight.shape[1]} features, got shape {x.shape}")
        return affine(x, self.weight, self.bias)
