"""Attention: each query takes a weighted mean of the values (Vaswani et al. 2017).

In shapes, N counts sequences, L queries, S keys and values, and E the features of a query or key.
Every mask becomes a *bias*: a term that is added to the scores, and is −∞ where a key is hidden.
"""

from typing import cast

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from minigrad.arrays import Array, devices
from minigrad.core import Tensor, raw
from minigrad.nn import init, noise
from minigrad.nn.linear import Linear, affine
from minigrad.nn.module import Module, Parameter, keeps_tensors
from minigrad.ops.creation import zeros
from minigrad.ops.special import softmax


def _as_bias(mask: ArrayLike, like: Array, blocked: bool) -> Array:
    """Turn a mask into a bias with the dtype of `like`.

    A mask of floats is one already. One of booleans gives −∞ where it equals `blocked`, and else 0.
    """
    if not isinstance(mask, Tensor):
        mask = devices.asarray(mask, devices.device_of(raw(like)))
    if mask.dtype.kind not in "bf":
        raise TypeError(f"a mask holds booleans or floats, not {mask.dtype}: use .astype(bool)")
    bias = mask if mask.dtype.kind == "f" else np.where(raw(mask) == blocked, -np.inf, 0)
    return bias.astype(like.dtype, copy=False)


def _causal_bias(query: Array, key: Array) -> Array:
    """The bias (L, S) that lets query i see only the keys 0 to i."""
    arange = devices.array_module(devices.device_of(raw(query))).arange
    return _as_bias(arange(query.shape[-2])[:, None] < arange(key.shape[-2]), query, blocked=True)


def _weights(query: Array, key: Array, biases: list[Array], scale: float | None = None) -> Array:
    """The attention weights softmax(scale·Q Kᵀ + Σ biases), of shape (..., L, S)."""
    scores = (query * (query.shape[-1] ** -0.5 if scale is None else scale)) @ key.mT
    for bias in biases:
        if np.broadcast_shapes(bias.shape, scores.shape) != scores.shape:
            raise ValueError(f"a mask of shape {bias.shape} does not fit scores of {scores.shape}")
        scores = scores + bias
    return softmax(scores)


@keeps_tensors
def scaled_dot_product_attention(
    query: Array,
    key: Array,
    value: Array,
    attn_mask: ArrayLike | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Array:
    """softmax(scale·Q Kᵀ + mask) V, for Q (..., L, E), K (..., S, E) and V (..., S, Eᵥ).

    `scale` is 1/√E by default. `attn_mask` broadcasts to (..., L, S): floats are added, and True
    marks a key that a query *may* see. A query that sees none gives zeros. With `enable_gqa`,
    each head of K and V, on axis −3, serves several of Q's.

    Memory grows as L × S.
    """
    if enable_gqa:
        key, value = (np.repeat(x, query.shape[-3] // x.shape[-3], axis=-3) for x in (key, value))
    biases = [] if attn_mask is None else [_as_bias(attn_mask, query, blocked=False)]
    if is_causal:
        biases.append(_causal_bias(query, key))
    return noise.dropout(_weights(query, key, biases, scale), dropout_p) @ value


class MultiheadAttention(Module):
    """Attention in `num_heads` learned subspaces: `output, weights = layer(query, key, value)`.

    `add_bias_kv` appends a learned key and value to each sequence, and `add_zero_attn` a pair of
    zeros.
    """

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        dropout: float = 0.0,
        bias: bool = True,
        add_bias_kv: bool = False,
        add_zero_attn: bool = False,
        kdim: int | None = None,
        vdim: int | None = None,
        batch_first: bool = False,
        device: str | None = None,
        dtype: DTypeLike = np.float32,
    ):
        if min(embed_dim, num_heads) < 1 or embed_dim % num_heads:
            raise ValueError(f"embed_dim {embed_dim} must be a multiple of num_heads, {num_heads}")
        self.embed_dim, self.kdim, self.vdim = embed_dim, kdim or embed_dim, vdim or embed_dim
        self.num_heads, self.dropout = num_heads, dropout
        self.add_zero_attn, self.batch_first = add_zero_attn, batch_first

        def new(*shape: int) -> Parameter:
            return Parameter(zeros(shape, dtype, device))

        if self.kdim == self.vdim == embed_dim:
            self.in_proj_weight = init.xavier_uniform_(new(3 * embed_dim, embed_dim))
        else:
            self.q_proj_weight = init.xavier_uniform_(new(embed_dim, embed_dim))
            self.k_proj_weight = init.xavier_uniform_(new(embed_dim, self.kdim))
            self.v_proj_weight = init.xavier_uniform_(new(embed_dim, self.vdim))
        self.in_proj_bias = new(3 * embed_dim) if bias else None
        self.bias_k = init.xavier_normal_(new(1, 1, embed_dim)) if add_bias_kv else None
        self.bias_v = init.xavier_normal_(new(1, 1, embed_dim)) if add_bias_kv else None
        self.out_proj = Linear(embed_dim, embed_dim, bias, device, dtype)
        if self.out_proj.bias is not None:
            init.zeros_(self.out_proj.bias)

    def forward(
        self,
        query: ArrayLike,
        key: ArrayLike,
        value: ArrayLike,
        key_padding_mask: ArrayLike | None = None,
        need_weights: bool = True,
        attn_mask: ArrayLike | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        """Return the output, shaped like `query`, and the attention weights.

        The weights are (N, L, S), or (N, heads, L, S) if not `average_attn_weights`.

        query:             (L, N, embed_dim), or (N, L, embed_dim) if `batch_first`. N is optional.
        key, value:        the same, with S steps of `kdim` and `vdim` features.
        key_padding_mask:  (N, S). True marks a key to *ignore*, and floats are added to the scores.
        attn_mask:         likewise, but with a row for each query: (L, S), or (N · heads, L, S).
        """
        inputs = [self.as_input(x) for x in (query, key, value)]
        single = inputs[0].ndim == 2
        q, k, v = self._projected_heads(inputs)
        n, n_queries, n_keys = len(q), q.shape[2], k.shape[2]

        biases = [_causal_bias(q, k)] if is_causal else []
        if key_padding_mask is not None:
            bias = _checked_bias(key_padding_mask, q, [(n_keys,) if single else (n, n_keys)])
            biases.append(bias.reshape(n, 1, 1, n_keys))
        if attn_mask is not None:
            pairs = n_queries, n_keys
            bias = _checked_bias(attn_mask, q, [pairs, (n * self.num_heads, *pairs)])
            biases.append(bias if bias.ndim == 2 else bias.reshape(n, self.num_heads, *pairs))
        k, v = self._with_extra_steps(k, self.bias_k), self._with_extra_steps(v, self.bias_v)
        if extra := k.shape[2] - n_keys:  # no mask hides the appended keys
            biases = [np.pad(bias, [(0, 0)] * (bias.ndim - 1) + [(0, extra)]) for bias in biases]

        weights = noise.dropout(cast(Tensor, _weights(q, k, biases)), self.dropout, self.training)
        out = self.out_proj((weights @ v).swapaxes(1, 2).reshape(n, n_queries, self.embed_dim))
        out = out[0] if single else out if self.batch_first else out.swapaxes(0, 1)
        if not need_weights:
            return out, None
        weights = weights.mean(axis=1) if average_attn_weights else weights
        return out, weights[0] if single else weights

    def _projected_heads(self, inputs: list[Tensor]) -> list[Tensor]:
        """Project the queries, keys and values. Each becomes (N, heads, steps, head's features)."""
        shapes, sizes = [x.shape for x in inputs], [self.embed_dim, self.kdim, self.vdim]
        if {x.ndim for x in inputs} not in ({2}, {3}) or [s[-1] for s in shapes] != sizes:
            raise ValueError(f"expected 2 or 3 axes and {sizes} features, but got shapes {shapes}")
        q, k, v = (
            x[None] if x.ndim == 2 else x if self.batch_first else x.swapaxes(0, 1) for x in inputs
        )
        if len(q) != len(k) or k.shape[:2] != v.shape[:2]:
            raise ValueError(f"the batches, or the steps of key and value, differ in {shapes}")
        if self.kdim == self.vdim == self.embed_dim:
            weights = list(self.in_proj_weight.reshape(3, self.embed_dim, self.embed_dim))
        else:
            weights = [self.q_proj_weight, self.k_proj_weight, self.v_proj_weight]
        biases = [None] * 3 if self.in_proj_bias is None else self.in_proj_bias.reshape(3, -1)
        return [self._split_heads(x) for x in map(affine, (q, k, v), weights, biases)]

    def _split_heads(self, x: Tensor) -> Tensor:
        """Reshape (N, steps, embed_dim) to (N, heads, steps, embed_dim / heads)."""
        size = self.embed_dim // self.num_heads
        return x.reshape(*x.shape[:2], self.num_heads, size).swapaxes(1, 2)

    def _with_extra_steps(self, x: Tensor, learned: Tensor | None) -> Tensor:
        """Append to keys or values the steps that `add_bias_kv` and `add_zero_attn` ask for."""
        shape = (*x.shape[:2], 1, x.shape[3])
        steps = [] if learned is None else [np.broadcast_to(self._split_heads(learned), shape)]
        if self.add_zero_attn:
            steps.append(np.zeros_like(x, shape=shape))
        return cast(Tensor, np.concatenate([x, *steps], axis=2)) if steps else x


def _checked_bias(mask: ArrayLike, like: Tensor, shapes: list[tuple[int, ...]]) -> Array:
    """The bias of a mask in which True hides a key. It must have one of `shapes`."""
    if np.shape(mask) not in shapes:
        allowed = " or ".join(map(str, shapes))
        raise ValueError(f"a mask has shape {np.shape(mask)}, but must have shape {allowed}")
    return _as_bias(mask, like, blocked=True)
