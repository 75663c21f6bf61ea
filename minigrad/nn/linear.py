"""The dense layer, and its special case for one-hot inputs: the embedding."""

import math
from collections.abc import Collection
from typing import cast

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from minigrad import random
from minigrad.arrays import Array, Shape
from minigrad.core import Rule, Tensor
from minigrad.functional.fusion import fused
from minigrad.nn.labels import as_indices
from minigrad.nn.module import Module, Parameter
from minigrad.ops.indexing import gather


@fused
def affine(x: Array, weight: Array, bias: Array | None) -> Array:
    """x Wᵀ + b, for x of shape (..., in), W of (out, in), and b of (out,) or None."""
    return x @ weight.T if bias is None else x @ weight.T + bias


@affine.fast
def _(x: Array, weight: Array, bias: Array | None) -> tuple[Array, Rule]:
    rows = x.reshape(math.prod(x.shape[:-1]), x.shape[-1])
    out = rows @ weight.T if bias is None else rows @ weight.T + bias

    def backward(g: Array, wanted: Collection[int]) -> tuple[Array | None, ...]:
        g = g.reshape(len(rows), len(weight))
        return (
            (g @ weight).reshape(x.shape) if 0 in wanted else None,
            g.T @ rows if 1 in wanted else None,
            g.sum(axis=0) if 2 in wanted else None,
        )

    return out.reshape(*x.shape[:-1], len(weight)), backward


def fan_in_uniform(shape: Shape, fan_in: int, dtype: DTypeLike, device: str | None) -> Parameter:
    """A parameter that is uniform in ±1/√fan_in, which is how PyTorch's layers start."""
    bound = 1 / math.sqrt(max(fan_in, 1))
    return Parameter((2 * random.uniform(shape, dtype, device) - 1) * bound)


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
        x = self.as_input(input)
        if x.shape[-1:] != self.weight.shape[1:]:
            raise ValueError(f"Linear expects {self.weight.shape[1]} features, got shape {x.shape}")
        return affine(x, self.weight, self.bias)


class Embedding(Module):
    """A table of vectors: indices of shape (...) give rows of shape (..., embedding_dim).

    Rows start standard normal. The row `padding_idx` starts at 0 and gets no gradient.
    """

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        *,
        device: str | None = None,
        dtype: DTypeLike = np.float32,
    ):
        self.num_embeddings, self.embedding_dim = num_embeddings, embedding_dim
        self.weight = Parameter(random.normal((num_embeddings, embedding_dim), dtype, device))
        self.padding_idx = padding_idx
        if padding_idx is not None:
            if not -num_embeddings <= padding_idx < num_embeddings:
                raise ValueError(f"padding_idx {padding_idx} is not among {num_embeddings} rows")
            self.padding_idx = padding_idx % num_embeddings
            self.weight.edit()[padding_idx] = 0

    def forward(self, input: ArrayLike) -> Tensor:
        indices = as_indices(input, len(self.weight), self.weight.device, "embedding index")
        rows: Tensor = gather(self.weight, indices)
        if self.padding_idx is None:
            return rows
        return cast(Tensor, np.where((indices == self.padding_idx)[..., None], rows.detach(), rows))
