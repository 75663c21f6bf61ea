"""What an estimator is asked to differentiate: a network of stochastic units, and a criterion."""

import math
from collections.abc import Callable
from typing import NamedTuple, TypeVar, cast

import numpy as np
from numpy.typing import ArrayLike

from minigrad.arrays import Array, devices
from minigrad.arrays.numerics import flushed
from minigrad.core import Tensor, ancestors, no_grad, primitive, raw
from minigrad.ops.creation import tensor
from minigrad.ops.special import logsumexp, softmax
from minigrad.stochastic.units import OneHotUnits, Units, arange

# `network(draw)` calls `draw(logits)` for each stochastic layer, and returns f for each sample.
Network = Callable[[Callable[[ArrayLike], Tensor]], ArrayLike]
Values = TypeVar("Values", bound=Array)

MAX_STATES = 2**20  # of one row
MAX_ENTRIES = 2**26  # states × rows × units

_BLACK_BOX = (
    "This estimator needs the derivative of f, so it cannot work with a black box: write f with "
    'differentiable operations, or use "reinforce", "rloo" or "disarm", which need only its value'
)


class Trace(NamedTuple):
    """One pass through a network, for M samples of each row."""

    layers: list[tuple[Units, Array]]  # each layer's units and their raw states, (M, ..., n)
    values: Tensor  # f, of shape (M, ...)


class Objective:
    """E f(h) from `n_samples` samples of each row; with `log`, the criterion log (1/M) Σ exp f."""

    def __init__(self, network: Network, n_samples: int, log: bool, categorical: bool):
        self.network, self.n_samples, self.log = network, n_samples, log
        self.kind = OneHotUnits if categorical else Units

    def run(
        self,
        choose: Callable[[int, Units], Array] | None = None,
        n_samples: int | None = None,
        differentiable: bool = False,
    ) -> Trace:
        """One pass. A layer's states are `choose(depth, units)`, or else are sampled.

        With `differentiable`, it is an error if f passes no gradient back to those states.
        """
        states: list[Tensor] = []
        layers: list[tuple[Units, Array]] = []
        rows: list[int] = []  # (M, ...), which the first layer fixes

        def draw(logits: ArrayLike) -> Tensor:
            logits, n_axes = as_logits(logits), len(self.kind.axes)
            if logits.ndim < n_axes:
                layout = "units" if n_axes == 1 else "units, classes"
                raise ValueError(f"logits need the shape (..., {layout}), not {logits.shape}")
            given, per_row = list(logits.shape[:-n_axes]), logits.shape[-n_axes:]
            if not layers:
                rows.extend([n_samples or self.n_samples, *given])
            elif given not in (rows, rows[1:]):
                raise ValueError(
                    f"the logits of layer {len(layers) + 1} have shape {logits.shape}, "
                    f"but the samples and rows so far are {tuple(rows)}"
                )
            units = self.kind(logits, (*rows, *per_row))
            h = units.sample() if choose is None else choose(len(layers), units)
            if h.shape != units.shape:
                h = np.broadcast_to(h, units.shape).copy()
            layers.append((units, raw(h)))
            states.append(h if isinstance(h, Tensor) else Tensor(h))
            return states[-1]

        try:
            values = self.network(draw)
        except TypeError as error:  # such as np.asarray(h) for an h that is tracked
            if differentiable and states and states[-1].requires_grad:
                error.add_note(_BLACK_BOX)
            raise
        if not layers:
            raise ValueError("the network has no stochastic layer: it never called draw(logits)")
        if not (isinstance(values, Tensor) and values.requires_grad):
            like = layers[0][0].logits
            values = tensor(values, like.dtype, like.device)
        if list(values.shape) != rows:
            raise ValueError(
                f"f must give one value for each sample and row, shape {tuple(rows)}, but gave "
                f"{values.shape} for h of shape {layers[-1][1].shape}: reduce with axis=-1, and "
                "index with h[..., i]"
            )
        if differentiable and not _flows_back(values, states):
            raise ValueError(f"f passes no gradient back to h. {_BLACK_BOX}")
        return Trace(layers, values)

    def terms(self, values: Values) -> Values:
        """The independent terms whose mean is the result: the M values, or with `log` just one."""
        return cast(Values, log_mean_exp(values)) if self.log else values

    def result(self, trace: Trace, gradients: list[Array] | None = None) -> Tensor:
        """The estimate for each row, with the gradient that flows through the trace's values.

        `gradients` adds to that: for each layer, an estimate of the derivative of the `terms` with
        respect to each sample's logits, as a raw array of shape (M, ..., n).
        """
        terms = self.terms(trace.values)
        if gradients is not None:
            for (units, _), gradient in zip(trace.layers, gradients, strict=True):
                terms = _attach(terms, units.logits, Tensor(gradient))
        return terms.mean(axis=0)

    def enumerate(self) -> tuple[Tensor, Tensor]:
        """log P(h) and f(h) for all S joint states of the layers, both of shape (S, ...)."""
        counts: list[int] = []

        def measure(depth: int, units: Units) -> Array:
            counts.append(units.count())
            states = math.prod(counts)
            if states > MAX_STATES or states * math.prod(units.shape) > MAX_ENTRIES:
                raise ValueError(
                    f"too large to enumerate: 2^{math.log2(states):.0f} states or more, for logits "
                    f"of shape {units.shape[1:]}. The limits are 2^{math.log2(MAX_STATES):.0f} "
                    f"states and 2^{math.log2(MAX_ENTRIES):.0f} for states × rows × units"
                )
            return units.mode(raw(units.logits))

        def each_state(depth: int, units: Units) -> Array:
            numbers = arange(units.shape[0], units.p) // math.prod(counts[:depth]) % counts[depth]
            return units.states(numbers.reshape(-1, *[1] * len(units.shape[1 : units.axes[0]])))

        with no_grad():
            self.run(measure, 1)
        trace = self.run(each_state, math.prod(counts))
        return cast(Tensor, sum(units.log_prob(h) for units, h in trace.layers)), trace.values


def _flows_back(values: Tensor, states: list[Tensor]) -> bool:
    """Whether the graph leads from `values` to each of the `states` that is tracked."""
    tracked = {h.node for h in states if h.node is not None}
    if not tracked or values.node is None:
        return not tracked
    return tracked <= set(ancestors(values.node, since=min(node.time for node in tracked)))


def as_logits(logits: ArrayLike) -> Tensor:
    """An array, list or tensor as a tensor of floats."""
    if not isinstance(logits, Tensor):
        logits = tensor(logits, device="gpu" if devices.device_of(logits) == "gpu" else None)
    return logits if logits.dtype.kind == "f" else logits.astype(np.float64)


def normalised_weights(log_weights: Array) -> Array:
    """w̄ = w / Σ w over the samples (Berglund 2017, Eq. 3.97)."""
    return flushed(softmax(log_weights, axis=0))


@primitive
def log_mean_exp(values: Array) -> Array:
    """log (1/M) Σ exp over the first axis, which is kept (Berglund 2017, Eq. 3.75, negated)."""
    return logsumexp(values, axis=0, keepdims=True) - math.log(len(values))


log_mean_exp.vjp(lambda g, out, values: g * normalised_weights(values))  # Eq. 3.81


@primitive
def _attach(terms: Array, logits: Array, gradient: Array) -> Array:
    """`terms`, unchanged, but with `gradient` as their derivative with respect to `logits`."""
    return terms.copy()


_attach.vjp(0)(lambda g, out, terms, logits, gradient: g)


@_attach.vjp(1)
def _(g: Array, out: Array, terms: Array, logits: Array, gradient: Array) -> Array:
    return g.reshape(*g.shape, *[1] * (gradient.ndim - g.ndim)) * _final(gradient, out)


@primitive
def _final(gradient: Array, source: Array) -> Array:
    """Marks an estimate that depends on `source` in a way that the graph does not hold."""
    return gradient


@_final.vjp(1)
def _(g: Array, out: Array, gradient: Array, source: Array) -> Array:
    raise NotImplementedError(
        'this estimator gives first derivatives only: use estimator="exact" for higher ones'
    )
