"""The dense layer, y = x Wᵀ + b (Berglund 2017, Eq. 2.14, without the nonlinearity φ).

The paper has one example as a column, b + Wh. Here the examples of a batch are the rows of x, so W
is transposed: x is (..., in), W is (out, in), b is (out,) and y is (..., out).

This is also the smallest example of a *fused* op, which has a plain definition that the engine can
differentiate to any order, and a fast pass with its first derivative written by hand.
"""

import math
from collections.abc import Collection

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from minigrad import random
from minigrad.arrays import Array, Shape
from minigrad.core import Rule, Tensor
from minigrad.functional.fusion import fused
from minigrad.nn.module import Module, Parameter


class Linear(Module):
    """y = x Wᵀ + b (Berglund 2017, Eq. 2.14). W and b start uniform in ±1/√in_features."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: str | None = None,
        dtype: DTypeLike = np.float32,
    ):
        self.in_features, self.out_features = in_features, out_features
        self.weight = fan_in_uniform((out_features, in_features), in_features, dtype, device)
        self.bias = fan_in_uniform((out_features,), in_features, dtype, device) if bias else None

    def forward(self, input: ArrayLike) -> Tensor:
        x = self.as_input(input)  # an array or list becomes a tensor of the weights' dtype
        if x.shape[-1:] != self.weight.shape[1:]:
            raise ValueError(f"Linear expects {self.weight.shape[1]} features, got shape {x.shape}")
        return affine(x, self.weight, self.bias)


@fused
def affine(x: Array, weight: Array, bias: Array | None) -> Array:
    """x Wᵀ + b, for x of shape (..., in), W of (out, in), and b of (out,) or None."""
    return x @ weight.T if bias is None else x @ weight.T + bias


@affine.fast
def _(x: Array, weight: Array, bias: Array | None) -> tuple[Array, Rule]:
    """The fast pass, on plain arrays. Returns y and its backward function."""
    rows = x.reshape(math.prod(x.shape[:-1]), x.shape[-1])  # (examples, in)
    out = rows @ weight.T if bias is None else rows @ weight.T + bias

    def backward(g: Array, wanted: Collection[int]) -> tuple[Array | None, ...]:
        """Given g = ∂loss/∂y, return the gradients of x, W and b: gW, gᵀx, and g summed over rows.

        `wanted` has the positions of the arguments that need a gradient. The others get None.
        """
        g = g.reshape(len(rows), len(weight))
        return (
            (g @ weight).reshape(x.shape) if 0 in wanted else None,
            g.T @ rows if 1 in wanted else None,
            g.sum(axis=0) if 2 in wanted else None,
        )

    return out.reshape(*x.shape[:-1], len(weight)), backward


def fan_in_uniform(shape: Shape, fan_in: int, dtype: DTypeLike, device: str | None) -> Parameter:
    """A new parameter, uniform in ±1/√fan_in as in PyTorch. `fan_in` counts a unit's inputs."""
    bound = 1 / math.sqrt(max(fan_in, 1))
    return Parameter((2 * random.uniform(shape, dtype, device) - 1) * bound)
