"""Gibbs sampling, and the one interface through which samplers and estimators see a model.

Tempering and AIS both need more than the model: they need a path of distributions p_β that leads
from a simple one at β = 0 to the model at β = 1. Here the simple one has independent units, and
the energy along the path is (1 − β)·E_base + β·E_model, but for `Block.squared`. All arrays are
raw, one row per chain.
"""

import math
from collections.abc import Callable
from typing import NamedTuple, Protocol, TypeAlias

import numpy as np

import minigrad as mg
from minigrad.arrays import Array, Operand
from minigrad.models.energy.units import Binary, Units


class Moves(Protocol):
    """What a sampler needs of a model. `beta` is a number, or one for each row."""

    def log_density(self, x: Array, beta: Operand) -> Array:
        """log p_β(x) + log Z_β, for each row."""

    def transition(self, x: Array, beta: Operand) -> Array:
        """New states, by a random move that leaves p_β invariant. It must not write into `x`."""


class AnnealingPath(Moves, Protocol):
    """What an energy model of your own must provide: those, and the base distribution."""

    def sample_base(self, n_chains: int) -> Array:
        """Exact samples of p_0."""

    def log_base_partition(self) -> Array:
        """log Z_0."""


def _is_model(beta: Operand) -> bool:
    """Whether β is the plain number 1, at which there is nothing to mix."""
    return isinstance(beta, int | float) and beta == 1


def _temper(model: Array, base: Array, beta: Operand) -> Array:
    """(1 − β)·base + β·model, for a `model` that has a row for each chain."""
    if _is_model(beta):
        return model
    beta = _column(beta) if model.ndim == 2 else beta
    return beta * model + (1 - beta) * base


def _dot(x: Array, bias: Array) -> Array:
    """x·bias for each row, where `bias` is one vector or has a row for each."""
    return x @ bias if bias.ndim == 1 else (x * bias).sum(axis=1)


def _column(beta: Operand) -> Operand:
    return beta if isinstance(beta, int | float) else beta.reshape(-1, 1)


class Block(NamedTuple):
    """Units that are independent of each other once the other block is known."""

    units: Units
    bias: Array
    base_bias: Array  # their input at β = 0
    coupling: Callable[[Array], Array]  # the other block's states -> what these units get from them
    squared: bool = False  # whether the bias is mixed by β², as it must be opposite Gaussian units

    def input(self, other: Array, beta: Operand = 1.0) -> Array:
        """The units' whole input, given the other block's states."""
        return self.tempered(self.coupling(other) + self.bias, beta)

    def tempered(self, a: Array, beta: Operand) -> Array:
        """Their input at β, given their input `a` in the model.

        Summing Gaussian units out adds ½‖β·their input‖² to the log density. Unless the bias that
        balances it shrinks alike, a mode far from the mean vanishes at middling β.
        """
        a = _temper(a, self.base_bias, beta)
        if not self.squared or _is_model(beta):
            return a
        return a - _column(beta * (1 - beta)) * (self.bias - self.base_bias)


class BlockGibbs:
    """The path of a machine with two blocks: an RBM's layers, or a DBM's even and odd layers.

    A state is that of the `kept` block. The `summed` one is summed out of every density.
    `step(x, beta)` is the machine's Gibbs step: by default a draw of each block in turn.
    """

    def __init__(
        self, kept: Block, summed: Block, step: Callable[[Array, Operand], Array] | None = None
    ):
        self.kept, self.summed, self.step = kept, summed, step
        self.units, self.n_units = kept.units, len(kept.bias)

    def next_input(self, x: Array, beta: Operand = 1.0) -> Array:
        """The input from which a Gibbs step draws the next state."""
        return self.kept.input(self.summed.units.sample(self.summed.input(x, beta)), beta)

    def log_density(self, x: Array, beta: Operand = 1.0) -> Array:
        kept = self.kept
        own = _temper(x @ kept.bias, _dot(x, kept.base_bias), beta) + kept.units.log_measure(x)
        return own + self.summed.units.log_normalizer(self.summed.input(x, beta))

    def transition(self, x: Array, beta: Operand = 1.0, clamped: Array | None = None) -> Array:
        """A Gibbs step. Entries where the mask `clamped` is true keep their values."""
        new = self.step(x, beta) if self.step else self.kept.units.sample(self.next_input(x, beta))
        return new if clamped is None else np.where(clamped, x, new)

    def conditional_mean(self, x: Array) -> Array:
        """The mean of each unit given its neighbours: a state with less noise, for showing."""
        return self.kept.units.mean(self.next_input(x))

    def sample_base(self, n_chains: int) -> Array:
        return self.units.sample(np.broadcast_to(self.kept.base_bias, (n_chains, self.n_units)))

    def log_base_partition(self) -> Array:
        kept, summed = (b.units.log_normalizer(b.base_bias) for b in (self.kept, self.summed))
        return kept + summed

    def enumerable(self) -> tuple[float, Callable[[Array], Array]]:
        """The fewest binary units whose states give Z, and their log density."""
        sizes = [len(b.bias) if b.units.binary else math.inf for b in (self.kept, self.summed)]
        path = self if sizes[0] <= sizes[1] else BlockGibbs(self.summed, self.kept)
        return min(sizes), path.log_density

    # A base other than the machine's own is given by its inputs to all units, the kept ones first.

    def with_base(self, inputs: Array) -> "BlockGibbs":
        """The path from that base: one for all chains, or a row for each."""
        kept, summed = self._by_block(inputs)
        return BlockGibbs(
            self.kept._replace(base_bias=kept),
            self.summed._replace(base_bias=summed, squared=False),
        )

    def all_means(self, x: Array) -> Array:
        """The means of all units near the state x."""
        return np.hstack([self.conditional_mean(x), self.summed.units.mean(self.summed.input(x))])

    def inputs_for(self, means: Array) -> Array:
        """The inputs that give independent units those means."""
        kept, summed = self._by_block(means)
        return np.hstack([self.kept.units.input_for(kept), self.summed.units.input_for(summed)])

    def sweep(self, x: Array, beta: Operand) -> Array:
        """A Gibbs step that returns the states of all units."""
        h = self.summed.units.sample(self.summed.input(x, beta))
        return np.hstack([self.kept.units.sample(self.kept.input(h, beta)), h])

    def _by_block(self, values: Array) -> tuple[Array, Array]:
        return values[..., : self.n_units], values[..., self.n_units :]


class SingleSiteGibbs:
    """The path of binary units with energy −½ xᵀJx − bᵀx. J is symmetric, with a zero diagonal."""

    def __init__(self, couplings: Array, bias: Array, base_bias: Array):
        self.couplings, self.bias, self.base_bias = couplings, bias, base_bias
        self.units, self.n_units = Binary(), len(bias)

    def next_input(self, x: Array) -> Array:
        """Each unit's input from all the others."""
        return x @ self.couplings + self.bias

    def log_density(self, x: Array, beta: Operand = 1.0) -> Array:
        model = ((x @ self.couplings) * x).sum(axis=1) / 2 + x @ self.bias
        return _temper(model, _dot(x, self.base_bias), beta)

    def transition(self, x: Array, beta: Operand = 1.0, clamped: Array | None = None) -> Array:
        """Sample each unit in turn, given all the others, unless the mask `clamped` holds it."""
        x = x.copy()
        # u < σ(a) is logit(u) < a, so a whole sweep's noise can be prepared at once.
        u = mg.random.current().uniform_like(x)
        thresholds = np.log(u / (1 - u))
        for i in range(x.shape[1]):
            a = _temper(x @ self.couplings[i] + self.bias[i], self.base_bias[..., i], beta)
            on = thresholds[:, i] < a
            x[:, i] = on if clamped is None else np.where(clamped[:, i], x[:, i], on)
        return x

    def conditional_mean(self, x: Array) -> Array:
        return self.units.mean(self.next_input(x))

    def sample_base(self, n_chains: int) -> Array:
        return self.units.sample(np.broadcast_to(self.base_bias, (n_chains, self.n_units)))

    def log_base_partition(self) -> Array:
        return self.units.log_normalizer(self.base_bias)

    def enumerable(self) -> tuple[float, Callable[[Array], Array]]:
        return self.n_units, self.log_density

    # As for `BlockGibbs`. Here a state holds all the units.

    def with_base(self, inputs: Array) -> "SingleSiteGibbs":
        return SingleSiteGibbs(self.couplings, self.bias, inputs)

    def inputs_for(self, means: Array) -> Array:
        return self.units.input_for(means)

    all_means, sweep = conditional_mean, transition


Gibbs: TypeAlias = BlockGibbs | SingleSiteGibbs


class Clamped:
    """The `Moves` of a path's distribution given the entries that `mask` marks."""

    def __init__(self, path: Gibbs, mask: Array):
        self.path, self.mask, self.log_density = path, mask, path.log_density

    def transition(self, x: Array, beta: Operand) -> Array:
        copies = len(x) // len(self.mask)  # one at each temperature
        return self.path.transition(x, beta, np.tile(self.mask, (copies, 1)))
