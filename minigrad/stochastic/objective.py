"""What an estimator works with: layers of stochastic units, the objective, and its base class.

The formulas are in estimators.py. In shapes, M is the number of samples, `...` stands for any axes
of rows, and n is the number of units. A raw array is a NumPy or CuPy array, outside the graph.
"""

import math
from collections.abc import Callable
from typing import NamedTuple, TypeVar, cast

import numpy as np
from numpy.typing import ArrayLike

from minigrad import distributions, random
from minigrad.arrays import Array, devices
from minigrad.arrays.numerics import flushed
from minigrad.core import Tensor, ancestors, no_grad, primitive, raw
from minigrad.data import check_counts
from minigrad.nn.labels import indicators
from minigrad.ops.creation import tensor
from minigrad.ops.special import logsumexp, softmax
from minigrad.saving.saveable import Saveable

# `network(draw)` calls `draw(logits)` for each stochastic layer, and returns f for each sample.
Network = Callable[[Callable[[ArrayLike], Tensor]], ArrayLike]
Values = TypeVar("Values", bound=Array)

MAX_STATES = 2**20  # the most joint states of one row's units that are enumerated
MAX_ENTRIES = 2**26  # the limit on states × rows × units, which bounds the memory

_BLACK_BOX = (
    "This estimator needs the derivative of f, so it cannot work with a black box: write f with "
    'differentiable operations, or use "reinforce", "rloo" or "disarm", which need only its value'
)


# --------------------------------------------------------------------------------- a layer of units


class StochasticUnits:
    """A layer of units that are 1 with probability p = σ(a), else 0 (Berglund 2017, Eq. 2.23).

    `logits` is the tensor a, `p` is a raw array, and `mean` is the function σ. A sample h has the
    shape `shape`: that of the logits, or one that they broadcast to, such as (M, ..., n).
    `OneHotUnits` is the categorical variant. For both, the score ∂log P(h)/∂a is h − p.
    """

    distribution: distributions.Distribution = distributions.Bernoulli()
    axes: tuple[int, ...] = (-1,)  # the axes that hold one row's units

    def __init__(self, logits: Tensor, shape: tuple[int, ...] | None = None):
        self.logits, self.shape = logits, logits.shape if shape is None else shape
        self.mean = self.distribution.mean
        self.p = self.mean(raw(logits))

    def log_prob(self, h: Array) -> Array:
        """log P(h) for each row, differentiable in the logits."""
        return self.distribution.log_terms(h, self.logits).sum(axis=self.axes)

    def spread(self, per_row: Array) -> Array:
        """Add axes to an array of one number per row, so that it broadcasts over the units."""
        return per_row.reshape(*per_row.shape, *[1] * len(self.axes))

    def uniform(self) -> Array:
        """Uniform noise in the shape of a sample."""
        return random.current().uniform(self.shape, self.p.dtype, devices.device_of(self.p))

    def slope(self, p: Array, g: Array) -> Array:
        """Return (∂p/∂a)ᵀ·g, the backward pass of `mean` at the point where its output is `p`."""
        return p * (1 - p) * g

    def sample(self) -> Array:
        """A draw of h, as a raw array."""
        return random.current().bernoulli(np.broadcast_to(self.p, self.shape))

    def noise(self) -> Array:
        """Draw noise z such that `mode(a + z)` is a sample of h: logistic, or Gumbel if one-hot."""
        u = self.uniform()
        return np.log(u / (1 - u))

    def mode(self, a: Array) -> Array:
        """The most likely h under the raw logits `a`."""
        return (a > 0).astype(a.dtype)

    def count(self) -> int:
        """The number of joint states of one row's units."""
        return 1 << self.shape[-1]

    def states(self, numbers: Array) -> Array:
        """Decode state `numbers`, from 0 to `count()` − 1, into values of h on new last axes."""
        return _digits(numbers, 2, self.shape[-1]).astype(self.p.dtype)


class OneHotUnits(StochasticUnits):
    """One-hot units with probabilities softmax(a). The last two axes are (units, classes)."""

    distribution, axes = distributions.Categorical(), (-2, -1)

    def slope(self, p: Array, g: Array) -> Array:
        return p * (g - (p * g).sum(axis=-1, keepdims=True))

    def sample(self) -> Array:
        return random.current().categorical(np.broadcast_to(self.p, self.shape))

    def noise(self) -> Array:
        return -np.log(-np.log(self.uniform()))

    def mode(self, a: Array) -> Array:
        return indicators(a.argmax(axis=-1), self.shape[-1], a.dtype)

    def count(self) -> int:
        return int(self.shape[-1] ** self.shape[-2])

    def states(self, numbers: Array) -> Array:
        n_units, n_classes = self.shape[-2:]
        return indicators(_digits(numbers, n_classes, n_units), n_classes, self.p.dtype)


def arange(n: int, like: Array) -> Array:
    """0 to n − 1, on the device of the raw array `like`."""
    numbers: Array = devices.module_of(like).arange(n)
    return numbers


def _digits(numbers: Array, base: int, length: int) -> Array:
    """The `length` digits of each number in `base`, least significant first, on a new last axis."""
    return numbers[..., None] // base ** arange(length, numbers) % base


# ------------------------------------------------------------------ the objective and its estimator


class ExecutionTrace(NamedTuple):
    """The record of one forward pass through a network, with M samples for each row."""

    layers: list[tuple[StochasticUnits, Array]]  # each layer's units and its h, (M, ..., n)
    values: Tensor  # f, of shape (M, ...)


class Objective:
    """A network of stochastic layers, and the criterion whose gradient is to be estimated.

    From M = `n_samples` samples of each row, the criterion is (1/M) Σ f(h), or with `log`,
    log (1/M) Σ exp f(h). With `categorical` the units are one-hot, and otherwise binary.
    """

    def __init__(self, network: Network, n_samples: int, log: bool, categorical: bool):
        self.network, self.n_samples, self.log = network, n_samples, log
        self.unit_type = OneHotUnits if categorical else StochasticUnits

    def run(
        self,
        choose: Callable[[int, StochasticUnits], Array] | None = None,
        n_samples: int | None = None,
        differentiable: bool = False,
    ) -> ExecutionTrace:
        """Run the network once, and return each layer's states and the values of f.

        choose:         `choose(depth, units)` gives a layer's states. By default they are sampled.
        n_samples:      the number of samples in this pass, if not the objective's own.
        differentiable: raise an error if f passes no gradient back to the states.
        """
        states: list[Tensor] = []
        layers: list[tuple[StochasticUnits, Array]] = []
        rows: list[int] = []  # the shape (M, ...) of f, which the first layer fixes

        def draw(logits: ArrayLike) -> Tensor:
            logits, n_axes = as_logits(logits), len(self.unit_type.axes)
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
            units = self.unit_type(logits, (*rows, *per_row))
            h = units.sample() if choose is None else choose(len(layers), units)
            if h.shape != units.shape:
                h = np.broadcast_to(h, units.shape).copy()
            layers.append((units, raw(h)))
            states.append(h if isinstance(h, Tensor) else Tensor(h))
            return states[-1]

        try:
            values = self.network(draw)
        except TypeError as error:  # such as np.asarray(h), when h requires a gradient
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
        return ExecutionTrace(layers, values)

    def terms(self, values: Values) -> Values:
        """The independent terms whose mean is the criterion, given f's `values`, (M, ...).

        They are the M values themselves, or with `log` their log-mean-exp, of shape (1, ...).
        """
        return cast(Values, log_mean_exp(values)) if self.log else values

    def result(self, trace: ExecutionTrace, gradients: list[Array] | None = None) -> Tensor:
        """Return the criterion for each row, as a tensor of shape (...).

        Backpropagation from it follows the graph of `trace.values`. `gradients` adds what that
        graph lacks: for each layer, an estimate of the derivative of the `terms` with respect to
        each sample's logits, as a raw array of shape (M, ..., n).
        """
        terms = self.terms(trace.values)
        if gradients is not None:
            for (units, _), gradient in zip(trace.layers, gradients, strict=True):
                terms = _attach(terms, units.logits, Tensor(gradient))
        return terms.mean(axis=0)

    def enumerate(self) -> tuple[Tensor, Tensor]:
        """log P(h) and f(h) for all S joint states of the layers, both of shape (S, ...)."""
        counts: list[int] = []  # the number of states of each layer

        def count_states(depth: int, units: StochasticUnits) -> Array:
            counts.append(units.count())
            states = math.prod(counts)
            if states > MAX_STATES or states * math.prod(units.shape) > MAX_ENTRIES:
                raise ValueError(
                    f"too large to enumerate: 2^{math.log2(states):.0f} states or more, for logits "
                    f"of shape {units.shape[1:]}. The limits are 2^{math.log2(MAX_STATES):.0f} "
                    f"states and 2^{math.log2(MAX_ENTRIES):.0f} for states × rows × units"
                )
            return units.mode(raw(units.logits))

        def each_state(depth: int, units: StochasticUnits) -> Array:
            # Sample s is joint state s: its mixed-radix digits number the layers' states.
            numbers = arange(units.shape[0], units.p) // math.prod(counts[:depth]) % counts[depth]
            return units.states(numbers.reshape(-1, *[1] * len(units.shape[1 : units.axes[0]])))

        with no_grad():  # a first pass, only to learn the sizes of the layers
            self.run(count_states, 1)
        trace = self.run(each_state, math.prod(counts))
        return cast(Tensor, sum(units.log_prob(h) for units, h in trace.layers)), trace.values


class Estimator(Saveable):
    """Base class of the gradient estimators. A subclass writes `estimate`, from these parts:

        objective.run()            one forward pass. The trace that it returns has `(units, h)` for
                                   each of its `layers`, and f as its `values`
        objective.terms(values)    the terms whose mean is the criterion
        units.spread(signal)       one number per row, with axes to broadcast against h
        objective.result(trace, estimates)   the criterion, with an estimate for each layer's logits

    `audit` is exact only if the estimator draws by `units.sample()`, or by `bernoulli` or
    `categorical` of the current generator. `Reinforce` is a short example.
    """

    min_samples = 1  # the fewest samples that it works with, and the default number
    why_several = "it compares each sample with the others"  # the error's reason, if too few
    binary_only = False

    def estimate(self, objective: Objective) -> Tensor:
        """Return the criterion for each row, as a tensor whose gradient is this estimator's."""
        raise NotImplementedError(f"{type(self).__name__} has no estimate method")

    def check(self, n_samples: int, categorical: bool = False) -> None:
        """Raise a ValueError that says why, if the estimator cannot work in this setting."""
        name = type(self).__name__
        check_counts(n_samples=n_samples)
        if n_samples < self.min_samples:
            raise ValueError(
                f"{name} needs n_samples ≥ {self.min_samples}, got {n_samples}: {self.why_several}"
            )
        if categorical and self.binary_only:
            raise ValueError(f"{name} is defined for binary units only, not for categorical ones")


def _flows_back(values: Tensor, states: list[Tensor]) -> bool:
    """Whether `values` depends, in the graph, on each of the `states` that requires a gradient."""
    tracked = {h.node for h in states if h.node is not None}
    if not tracked or values.node is None:
        return not tracked
    return tracked <= set(ancestors(values.node, since=min(node.time for node in tracked)))


def as_logits(logits: ArrayLike) -> Tensor:
    """Convert an array, list or tensor to a tensor of floats, on the device where it is."""
    if not isinstance(logits, Tensor):
        logits = tensor(logits, device="gpu" if devices.device_of(logits) == "gpu" else None)
    return logits if logits.dtype.kind == "f" else logits.astype(np.float64)


# -------------------------------------------------------------- operations with their own gradients


def normalised_weights(log_weights: Array) -> Array:
    """w̄ = w / Σ w over the first axis, that of the samples (Berglund 2017, Eq. 3.97).

    Tiny weights are flushed to 0, since arithmetic on subnormal numbers is slow.
    """
    return flushed(softmax(log_weights, axis=0))


@primitive
def log_mean_exp(values: Array) -> Array:
    """log (1/M) Σ exp over the first axis, which is kept (Berglund 2017, Eq. 3.75, negated)."""
    return logsumexp(values, axis=0, keepdims=True) - math.log(len(values))


log_mean_exp.vjp(lambda g, out, values: g * normalised_weights(values))  # Eq. 3.81


@primitive
def _attach(terms: Array, logits: Array, gradient: Array) -> Array:
    """Return `terms` unchanged, but with `gradient` as their derivative for `logits`."""
    return terms.copy()


_attach.vjp(0)(lambda g, out, terms, logits, gradient: g)


@_attach.vjp(1)
def _(g: Array, out: Array, terms: Array, logits: Array, gradient: Array) -> Array:
    return g.reshape(*g.shape, *[1] * (gradient.ndim - g.ndim)) * _first_order_only(gradient, out)


@primitive
def _first_order_only(gradient: Array, source: Array) -> Array:
    """Return `gradient` unchanged, and raise an error if it is differentiated again.

    The estimate depends on `source` in a way that the graph does not record, so a second
    derivative would be silently wrong.
    """
    return gradient


@_first_order_only.vjp(1)
def _(g: Array, out: Array, gradient: Array, source: Array) -> Array:
    raise NotImplementedError(
        'this estimator gives first derivatives only: use estimator="exact" for higher ones'
    )
